"""Look values up in a vocabulary. The graph has no hash function, so it holds the values themselves."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._arrow.categories import categories_of
from ..._base.onnx_graph import TEXT, Value
from .._kinds.base import Encoder
from .._kinds.categorical import FIRST_ID, MISSING, UNSEEN, ids_of
from .._kinds.number_texts import NUMBER
from .columns import Columns
from .numbers import DAY
from .texts import decomposed_forms

DATE = r"^\d{4}-\d\d-\d\d$"


def vocabulary_ids(name: str, values: Value, vocabulary: pa.Table, encoder: Encoder, columns: Columns) -> Value:
    input = encoder.inputs_of(name)[0]
    known = vocabulary["value"].combine_chunks()
    kind = "integer" if input.part else columns.raw[input.column].kind
    if values.dtype == TEXT:
        ids = _ids_by_text(name, known, encoder, kind, columns.is_cleaned(input.column))
        ids[columns.missing_text(input.column)] = MISSING
        return values.look_up(list(ids), np.array(list(ids.values()), np.int64), UNSEEN)
    # The feature itself says which id each candidate has.
    numbers, candidates = _candidates(known, kind)
    number_ids = ids_of(name, encoder, categories_of(candidates).keys())
    return values.look_up([*numbers, np.nan], np.append(number_ids, MISSING).astype(np.int64), UNSEEN)


def _ids_by_text(name: str, known: pa.Array, encoder: Encoder, kind: str, is_cleaned: bool) -> dict[str, int]:
    ids = np.arange(len(known)) + FIRST_ID if kind == "digits" else ids_of(name, encoder, categories_of(known).keys())
    by_text = {}
    for value, id in zip(known.to_pylist(), ids.tolist(), strict=True):
        try:
            by_text[value.decode()] = id
        except UnicodeDecodeError:  # ONNX's text is UTF-8, so no input can be this value.
            continue
    if is_cleaned:
        by_text |= {form: id for text, id in by_text.items() for form in decomposed_forms(text)}
    return by_text


def _candidates(known: pa.Array, kind: str) -> tuple[np.ndarray, pa.Array]:
    """Return the distinct doubles that may be in the vocabulary, and the values that they stand for."""
    if kind == "boolean":
        return np.array([0.0, 1.0]), pa.array([False, True])
    texts = known.filter(pc.match_substring_regex(known, DATE if kind == "time" else NUMBER)).cast(pa.large_string())
    if kind == "time":
        dates = texts.cast(pa.date32())
        return dates.view(pa.int32()).to_numpy() * float(DAY), dates
    numbers = np.unique([float(text) for text in texts.to_pylist() if text.strip().lower() not in ("true", "false")])
    return numbers, pa.array(numbers, pa.float64())
