"""Save and load a transform's files: one JSON file, and an Arrow file for each vocabulary and each label mean."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._base.errors import DatasetError
from .._base.storage import Folder, json_sha256
from ._column_types import ColumnType
from ._floats import float_types
from ._kinds.base import Feature, Fitted
from ._kinds.label_mean import LabelSums
from ._kinds.vocabulary import Vocabulary
from ._registry import from_definition, to_definition
from ._text_rule import TextRule
from ._zones import TimeZoneInfo

NAME = "features.json"
FORMAT = "tensorspan.features"
VERSION = 2
DIGEST_VERSION = 1  # A digest covers only the fields of this version, so that stored digests stay valid.


class State(NamedTuple):
    """The arguments that a `Transform` is built from."""

    features: Mapping[str, Feature]
    multi: frozenset[str]
    fitted: Mapping[str, Fitted]
    zones: Mapping[str, TimeZoneInfo]
    types: Mapping[str, ColumnType]
    text_rule: TextRule | None
    weight_ranges: Mapping[str, tuple[float, float]]


def digest_of(state: State) -> str:
    body, _ = _serialized(state)
    return json_sha256(body | {"version": DIGEST_VERSION})


def write(folder: Folder, state: State) -> None:
    if folder.info().is_file or folder.list():
        raise DatasetError(f"{folder.shown} exists, and nothing is overwritten. Choose a new or empty folder.")
    folder.make("")
    body, files = _serialized(state)
    for name, data in files.items():
        with folder.create(name) as file:
            file.write(data)
    body["clocks"] = {column: zone_info._asdict() for column, zone_info in state.zones.items()}
    body["types"] = dict(state.types)
    body["missing"] = None if state.text_rule is None else list(state.text_rule.missing)
    body["weight_ranges"] = {name: list(ends) for name, ends in state.weight_ranges.items()}
    folder.write_json(NAME, body)


def read(folder: Folder) -> State:
    """Read a saved transform's state, of any version. Tables have files of their own, and all else is JSON."""
    body = folder.read_json(NAME, FORMAT, VERSION)
    features = {}
    fitted = {}
    for index, entry in enumerate(body["features"]):
        name = entry["name"]
        features[name] = from_definition(name, entry["definition"])
        if "vocabulary_sha256" in entry:
            data = folder.read_checked(_vocabulary_file(index), entry["vocabulary_sha256"])
            fitted[name] = pa.ipc.open_file(data).read_all()
        elif features[name]._owner(name) == name:
            fitted[name] = features[name]._from_json(entry)
        if "sums_sha256" in entry:
            data = folder.read_checked(_sums_file(index), entry["sums_sha256"])
            fitted[name] = fitted[name].with_table(pa.ipc.open_file(data).read_all())
    fitted = {name: state for name, state in fitted.items() if state is not None}
    multi = frozenset(entry["name"] for entry in body["features"] if entry["multi"])
    if body["version"] == 1:
        body |= _added_in_version_2(body, features, fitted)
    zones = {column: TimeZoneInfo(**zone_info) for column, zone_info in body["clocks"].items()}
    text_rule = None if body["missing"] is None else TextRule(tuple(body["missing"]))
    weight_ranges = {name: (low, high) for name, (low, high) in body["weight_ranges"].items()}
    return State(features, multi, fitted, zones, body["types"], text_rule, weight_ranges)


def _added_in_version_2(
    body: Mapping[str, Any], features: Mapping[str, Feature], fitted: Mapping[str, Fitted]
) -> dict[str, Any]:
    """Infer, as far as possible, the fields that format version 1 lacks.

    Version 1 stores a session's zone only for times with a zone, and only if that session was not in UTC.
    """
    return {
        "clocks": {column: TimeZoneInfo(True, zone)._asdict() for column, zone in body.get("zones", {}).items()},
        "types": float_types(features, fitted),
        "missing": None,
        "weight_ranges": {},
    }


def without_values(feature: Feature) -> Feature:
    """Empty a vocabulary's given `values`. Its fitted table has them, so the definition only marks them as given."""
    if isinstance(feature, Vocabulary) and feature.values:
        return dataclasses.replace(feature, values=())
    return feature


def _serialized(state: State) -> tuple[dict[str, Any], dict[str, pa.Buffer]]:
    """Return the JSON file's body, and the contents of the other files by name."""
    entries = []
    files = {}
    for index, (name, feature) in enumerate(state.features.items()):
        entry = {"name": name, "definition": to_definition(without_values(feature)), "multi": name in state.multi}
        fitted = state.fitted.get(name)
        if isinstance(fitted, pa.Table):
            data = _as_arrow_file(fitted)
            files[_vocabulary_file(index)] = data
            entry["vocabulary_sha256"] = hashlib.sha256(data).hexdigest()
        elif fitted is not None:
            entry |= feature._to_json(fitted)
        if isinstance(fitted, LabelSums):
            data = _as_arrow_file(fitted.to_table())
            files[_sums_file(index)] = data
            entry["sums_sha256"] = hashlib.sha256(data).hexdigest()
        entries.append(entry)
    return {"format": FORMAT, "version": VERSION, "features": entries}, files


def _as_arrow_file(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        # Copying makes the bytes independent of how the table was sliced.
        writer.write_table(table.take(np.arange(len(table))).combine_chunks())
    return sink.getvalue()


def _vocabulary_file(index: int) -> str:
    return f"vocabulary-{index}.arrow"


def _sums_file(index: int) -> str:
    return f"label-sums-{index}.arrow"
