"""Turn a column of text into token ids, as a `Tokens` of the spec asks."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow import lists as _lists
from .._arrow.ragged import Ragged, offsets_of
from .._arrow.schema import SchemaLeaf, find_leaves
from .._base.errors import ConversionError, ElementError, RowLocation
from .._base.extras import import_extra
from .._base.user_code import once_per_process
from .layout import Column, EvenLengths, Output

PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")
ENCODING_BYTES = 100  # about what `tokenizers` keeps for each token


def find_text_leaf(schema: pa.Schema, column: str) -> SchemaLeaf:
    leaves = find_leaves(schema, column)
    if len(leaves) > 1 or leaves[0].sizes or not _lists.is_string(leaves[0].type):
        raise ConversionError(
            f"column {column!r} doesn't hold one string a row, which Tokens needs. Cast it, or join its parts."
        )
    return leaves[0]


def configured_tokenizer(tokenizer: object, length: int) -> tuple[str, int]:
    """Return the JSON of a copy of the tokenizer that cuts to `length` and doesn't pad, and the id to pad with."""
    tokenizer_class = import_extra("tokenizers", "tokens").Tokenizer
    if isinstance(tokenizer, tokenizer_class):
        settings = json.loads(tokenizer.to_str())
    elif isinstance(tokenizer, str | os.PathLike):
        try:
            settings = json.loads(tokenizer_class.from_file(os.fspath(tokenizer)).to_str())
        except Exception as error:  # `tokenizers` raises no narrower class.
            raise ConversionError(
                f"{os.fspath(tokenizer)} can't be read as a tokenizer: {error}.\n"
                "Give the path of a tokenizer.json, or a model's by Tokenizer.from_pretrained(name)."
            ) from None
    else:
        raise ConversionError(
            f"tokenizer must be a tokenizers.Tokenizer or the path of its file, not a {type(tokenizer).__name__}. "
            "For one of transformers, pass its backend_tokenizer."
        )
    own_pad_id = (settings.get("padding") or {}).get("pad_id")
    direction = (settings.get("truncation") or {}).get("direction", "Right")
    settings |= {"padding": None, "truncation": None}
    plain = _compiled(json.dumps(settings))
    special_tokens = len(plain.encode("").ids)
    if length <= special_tokens:
        raise ConversionError(f"length={length} leaves no room beside {special_tokens} special tokens. Raise it.")
    pad_ids = [own_pad_id, *map(plain.token_to_id, PAD_TOKENS), 0]
    settings["truncation"] = {"direction": direction, "max_length": length, "strategy": "LongestFirst", "stride": 0}
    return json.dumps(settings), next(pad_id for pad_id in pad_ids if pad_id is not None)


def _compiled(settings: str) -> Any:
    """Load a tokenizer from its JSON. From version 1 of the library, it must be compiled before it can encode."""
    tokenizer = import_extra("tokenizers", "tokens").Tokenizer.from_str(settings)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@dataclass(frozen=True)
class TokenDecoder:
    """Tokenizes the texts of a leaf. `tokenizer` is JSON, from `configured_tokenizer`."""

    name: str
    input: int
    descent: tuple[int | None, ...]
    tokenizer: str
    pad_id: int
    length: int

    def column(self) -> Column:
        return Column(self.name, "int32", widths=(self.length,), widest=(None,), pad=np.int32(self.pad_id).tobytes())

    def outputs(self, key: str, column: int) -> list[Output]:
        return [Output(key, "padded", (column,)), Output(f"{key}_lengths", "lengths", (column,))]

    def row_bytes(self, array: pa.Array, start: RowLocation, even: EvenLengths) -> int:
        """A token has about four bytes of text, and those past `length` are kept too."""
        return ENCODING_BYTES * (array.nbytes // (4 * len(array)) + 1)

    def read(self, array: pa.Array, start: RowLocation, even: EvenLengths) -> Ragged:
        texts = _lists.descended(array, self.descent)
        if texts.null_count:
            fix = "Replace nulls with empty text, as with df.fillna(''), or filter such rows out."
            raise ElementError(texts.is_null().index(True).as_py(), "is null", fix)
        _lists.check_text(texts)
        strings = texts.cast(pa.large_binary()).cast(pa.large_string()).to_pylist()
        ids = [encoding.ids for encoding in self._loaded().encode_batch(strings)]
        offsets = offsets_of(np.array(list(map(len, ids))))
        return Ragged(np.fromiter(itertools.chain.from_iterable(ids), np.int32, offsets[-1]), (offsets,))

    def _loaded(self) -> Any:
        """Parsing a large vocabulary takes a second, so a Python worker does it once for all its tasks."""
        key = hashlib.sha256(self.tokenizer.encode()).digest()
        return once_per_process(key, functools.partial(_compiled, self.tokenizer))
