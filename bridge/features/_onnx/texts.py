"""Clean and split text as a `TextRule` and a delimiter do.

ONNX can't compose accents. Two texts have the same composed form exactly if they have the same decomposed form, and a
table of characters gives that. So the graph decomposes, and a vocabulary also lists its values' `decomposed_forms`.
"""

from __future__ import annotations

import functools
import itertools
import unicodedata
from collections.abc import Iterator

import numpy as np

from ..._base.errors import FeatureError
from ..._base.onnx_graph import TEXT, Value
from .._text_rule import MAY_NEED_NORMALIZING, PLAIN_CHARACTERS, SPACES, TextRule, pattern_of, plain_text

NEEDS_NORMALIZING = f"(?s).*{MAY_NEED_NORMALIZING}.*"
NEEDS_CLEANING = f"{NEEDS_NORMALIZING}|[{SPACES}].*|.*[{SPACES}]"
LAST_DECOMPOSABLE = 0x2FA1D
MAX_FORMS = 4096  # A value has this many only with about twelve letters that each have several accents.


def cleaned(texts: Value, rule: TextRule) -> Value:
    """Clean texts of any shape. A missing one becomes empty. Texts that are clean already cost one regex match."""
    graph = texts.graph
    is_dirty = _matches(texts, NEEDS_CLEANING)
    with graph.subgraph() as cleaning:
        places = is_dirty.op("NonZero", dtype=np.int64).op("Transpose")
        cleaning.results = [texts.op("ScatterND", places, _rewritten(texts.op("GatherND", places)))]
    with graph.subgraph() as keeping:
        keeping.results = [texts]
    has_dirty = is_dirty.astype(np.int32).op("ReduceSum", keepdims=0) > 0
    texts = has_dirty.op("If", dtype=TEXT, then_branch=cleaning.proto, else_branch=keeping.proto)
    if rule.missing:
        words = [form for word in rule.missing_texts for form in (word, *decomposed_forms(word))]
        texts = texts.replace(_matches(texts, pattern_of(words)), "")
    return texts


def _matches(texts: Value, pattern: str) -> Value:
    return texts.op("RegexFullMatch", dtype=bool, pattern=pattern)


def _rewritten(texts: Value) -> Value:
    """Decompose and trim texts `(n,)`, character by character."""
    characters = texts.op("Tokenizer", domain="com.microsoft", mark=0, mincharnum=1, pad_value="", separators=[""])
    table = _replacements()
    replacements = characters.look_up(list(table), np.array(list(table.values()), TEXT), "")
    is_replaced = _matches(texts, NEEDS_NORMALIZING).unsqueeze(1) & ~replacements.equals("")
    characters = characters.replace(is_replaced, replacements)
    is_ink = (~_matches(characters, f"[{SPACES}]?")).astype(np.int32)
    is_inside = (is_ink.cumsum(1) > 0) & (is_ink.cumsum(1, reverse=True) > 0)
    return _joined(characters.keep(is_inside, ""))


def _joined(parts: Value) -> Value:
    """Join each row of `(n, width)` into one text. Each round joins neighbours, and so halves the width."""
    graph = parts.graph
    arguments = [graph.placeholder(dtype) for dtype in (np.int64, bool, TEXT)]
    with graph.subgraph(arguments, scalars=2) as halving:
        even = arguments[-1].padded("")
        pairs = even.slice(1, 0, -1, 2) + even.slice(1, 1, step=2)
        halving.results = [pairs.shape(1).squeeze(0) > 1, pairs]
    (joined,) = graph.node("Loop", [None, np.array(True), parts], [TEXT], body=halving.proto)
    return joined.reshape([-1])


@functools.cache
def _replacements() -> dict[str, str]:
    characters = (chr(code) for code in range(LAST_DECOMPOSABLE + 1) if not 0xD800 <= code < 0xE000)
    decomposed = {character: unicodedata.normalize("NFD", character) for character in characters}
    return {character: parts for character, parts in decomposed.items() if parts != character} | PLAIN_CHARACTERS


def decomposed_forms(text: str) -> Iterator[str]:
    """Yield the other texts that `cleaned` can give where the rule gives `text`: one for each order of its accents."""
    if text.isascii() or plain_text(text) != text:
        return
    decomposed = unicodedata.normalize("NFD", text)
    runs = ["".join(run) for _, run in itertools.groupby(decomposed, lambda part: unicodedata.combining(part) > 0)]
    for count, parts in enumerate(itertools.product(*map(_orders, runs))):
        if count == MAX_FORMS:
            raise FeatureError(f"the value {text!r} has too many accents for ONNX. Drop its column, or export for JAX.")
        if (form := "".join(parts)) != text:
            yield form


def _orders(marks: str) -> list[str]:
    """List the orders of these combining marks that Unicode counts as the same. Those of one class keep their order."""
    firsts = {unicodedata.combining(mark): index for index, mark in reversed(list(enumerate(marks)))}
    if len(firsts) == 1:
        return [marks]
    orders = (marks[index] + rest for index in firsts.values() for rest in _orders(marks[:index] + marks[index + 1 :]))
    return list(itertools.islice(orders, MAX_FORMS + 1))


def split(texts: Value, delimiter: str) -> Value:
    """Split texts `(n, 1)` into trimmed items `(n, width)`. Empty items remain, and every row ends with one."""
    items, _ = texts.graph.node("StringSplit", [texts.squeeze(1)], [TEXT, np.int64], delimiter=delimiter)
    # Without a delimiter, this operator splits at spaces. Allowed no split, it only trims them.
    trimmed, _ = texts.graph.node("StringSplit", [items.padded("")], [TEXT, np.int64], maxsplit=0)
    return trimmed.padded("").slice(2, 0, 1).squeeze(2)


def as_numbers(texts: Value, missing: str) -> Value:
    return texts.replace(texts.equals("") | texts.equals(missing), "nan").astype(np.float64)
