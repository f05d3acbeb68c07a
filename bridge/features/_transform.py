"""A fitted transform: apply it, save it, load it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow.lists import nested
from .._arrow.ragged import Ragged, concatenate
from .._base import html as _html
from .._base.errors import DatasetError, Place
from .._base.ship import shipped
from .._base.storage import folder_at, json_sha256
from .._convert.layout import Column, Layout, Output
from .._convert.spec import Tensor
from .._sources.packing import Packs, pack_sql, plan_packs, unpacked
from .._sources.source import is_dataframe
from ._arrow_inputs import read_input
from ._encode import Encoder, KeyIndex, Moments
from ._kinds import (
    FIRST,
    MOST_INDICATOR,
    Categorical,
    Feature,
    FeatureError,
    Numeric,
    Vocabulary,
    columns_of,
    from_dict,
    to_dict,
)
from ._records import column_batches, position_of
from ._vocabulary import counted_vocabularies

NAME, FORMAT, VERSION = "features.json", "tensorspan.features", 1


class Transform:
    """Fitted features. Get one from `fit` or `load`.

    `features` maps names to definitions, `columns` lists the columns that they read, `multi` has the names of
    the multi-valued ones, and `sizes` has each categorical feature's number of ids.
    """

    def __init__(self, features: Mapping[str, Feature], multi: frozenset[str], fitted: Mapping[str, Any]) -> None:
        self.features, self.multi, self.columns = dict(features), multi, columns_of(features)
        self._fitted = dict(fitted)
        indexed = {k: KeyIndex(v["key"].to_numpy()) if isinstance(v, pa.Table) else v for k, v in fitted.items()}
        # Executors need the keys alone, so the given values stay behind.
        self._encoder = Encoder({name: _without_values(f) for name, f in features.items()}, multi, indexed)
        self.sizes = {name: self._encoder.size(name) for name, f in features.items() if isinstance(f, Categorical)}
        self._layout = self._make_layout()

    def __repr__(self) -> str:
        return f"Transform({list(self.features)})"

    def _repr_html_(self) -> str:
        return _html.table(f"Transform: {len(self.features):,} features", ["feature", "columns", "as"], self._summary())

    def _summary(self) -> list[list[str]]:
        return [[name, ", ".join(columns_of(self.features, [name])), self._described(name)] for name in self.features]

    def _described(self, name: str) -> str:
        feature, count = self.features[name], self.sizes.get(name, FIRST) - FIRST
        if isinstance(feature, Numeric):
            return f"numeric ({feature.scale})"
        if isinstance(feature, Vocabulary):
            return f"categorical ({count:,} values{', several a row' * (name in self.multi)})"
        return f"{feature.part or to_dict(feature)['kind']} ({count:,} buckets)"

    @property
    def spec(self) -> dict[str, Tensor]:
        """With this, the bridge turns `apply`'s DataFrame into the arrays that `apply` gives without Spark."""
        return {
            c.name: Tensor(pad=0, shape=c.widths) if c.widths else Tensor(shape=c.inner or None)
            for c in self._layout.columns
        }

    @functools.cached_property
    def digest(self) -> str:
        """Equal for transforms with the same features and fitted values."""
        return json_sha256(self._stored()[0])

    def extend(self, frame: Any) -> Transform:
        """A transform whose counted vocabularies also have the DataFrame's new values, after the known ones.

        Every known value keeps its id. Scaling, boundaries and the widths of indicators stay as they are.
        """
        from ._spark_inputs import SparkInputs

        fixed = {self._encoder.owner(name) for name, f in self.features.items() if getattr(f, "indicator", False)}
        growing = {
            n: f
            for n, f in self.features.items()
            if isinstance(f, Vocabulary) and f.counted and n in self._fitted.keys() - fixed
        }
        fitted = dict(self._fitted)
        for name, table in (
            counted_vocabularies(SparkInputs(frame), self._encoder, growing) if growing else {}
        ).items():
            new = self._encoder.fitted[name].find(table["key"].to_numpy().view(np.uint64)) < 0
            fitted[name] = pa.concat_tables([fitted[name], table.filter(new)]).combine_chunks()
        return Transform(self.features, self.multi, fitted)

    def _departure_from(self, earlier: Transform) -> str | None:
        """The name of a feature that is neither as in `earlier` nor an extension of it, if there is one."""
        for name in sorted(self.features.keys() | earlier.features.keys()):
            if name not in self.features or name not in earlier.features:
                return name
            new, old = self._fitted.get(name), earlier._fitted.get(name)
            alike = _without_values(self.features[name]) == _without_values(earlier.features[name])
            if not alike or (name in self.multi) != (name in earlier.multi):
                return name
            if isinstance(old, pa.Table) and not getattr(self.features[name], "indicator", False):
                new = new[: len(old)]  # type: ignore[index]
            if not (old.equals(new) if isinstance(old, pa.Table) else np.array_equal(old, new)):  # type: ignore[arg-type]
                return name
        return None

    def vocabulary(self, name: str) -> pa.Table:
        """A vocabulary feature's `id`s, and their `value`s as canonical text."""
        table = self._fitted.get(self._encoder.owner(name))
        if not isinstance(table, pa.Table):
            raise FeatureError(f"feature {name!r} has no vocabulary.")
        ids = np.arange(self.sizes[name] - len(table), self.sizes[name], dtype=np.int32)
        try:
            return pa.table({"id": ids, "value": table["value"].cast(pa.large_string())})
        except pa.ArrowInvalid:  # from a binary column
            return pa.table({"id": ids, "value": table["value"]})

    def _ids_of(self, name: str, values: Any) -> np.ndarray:
        """The ids `(n,)` that a categorical feature, other than a cross, gives to single values."""
        owner = self._encoder.owner(name)
        plain: dict[str, Any] = dict.fromkeys(("column", "part", "delimiter", "length", "weights", "candidate"))
        plain.update(sequence=False, indicator=False)
        alone = dataclasses.replace(self.features[owner], **plain)
        fitted = {owner: self._fitted[owner]} if owner in self._fitted else {}
        return np.asarray(Transform({owner: alone}, frozenset(), fitted).apply({owner: values})[owner])

    def apply(self, source: Any, *, keep: Sequence[str] = ()) -> Any:
        """A DataFrame gives a DataFrame, with the columns `keep` first. Anything else gives arrays `(n, ...)`.

        That may be an Arrow stream, a pandas frame, a dict of columns, a list of records or a single record,
        and needs no JVM. Other columns are ignored. Raises `FeatureError`.
        """
        if is_dataframe(source):
            return self._apply_in_spark(source, [keep] if isinstance(keep, str) else list(keep))
        if keep:
            raise FeatureError("keep is for Spark DataFrames. Take other columns from the source itself.")
        inputs, rows, pieces = self._encoder.inputs(), 0, []
        for arrays in column_batches(source, self.columns, self._multi_columns):
            by_name = dict(zip(self.columns, arrays, strict=True))
            encoded = self._encoder.encode([read_input(i, by_name[i.column]) for i in inputs], Place(rows))
            pieces.append([encoded[column.name] for column in self._layout.columns])
            rows += len(arrays[0])
        data = pieces[0] if len(pieces) == 1 else [concatenate(column) for column in zip(*pieces, strict=True)]
        return self._layout.settled(self._layout.measure(data)).assemble(data)

    @functools.cached_property
    def _multi_columns(self) -> set[str]:
        """The columns that hold lists, as opposed to single values or delimited text."""
        return {input.column for input in self._encoder.inputs() if input.multi and not input.delimiter}

    def save(self, path: str | os.PathLike[str], *, filesystem: Any = None) -> None:
        """Write JSON and Arrow files into a new or empty folder, which may be on an object store."""
        folder = folder_at(path, filesystem)
        if folder.info().is_file or folder.list():
            raise DatasetError(f"{folder.shown} exists, and nothing is overwritten. Choose a new or empty folder.")
        folder.make("")
        body, files = self._stored()
        for name, data in files.items():
            with folder.create(name) as file:
                file.write(data)
        folder.write_json(NAME, body)

    def _stored(self) -> tuple[dict[str, Any], dict[str, pa.Buffer]]:
        entries, files = [], {}
        for index, (name, feature) in enumerate(self.features.items()):
            entry = {"name": name, "definition": to_dict(_without_values(feature)), "multi": name in self.multi}
            fitted = self._fitted.get(name)
            if isinstance(fitted, pa.Table):
                sink = pa.BufferOutputStream()
                with pa.ipc.new_file(sink, fitted.schema) as writer:
                    # A copy has equal bytes, however it was sliced.
                    writer.write_table(fitted.take(np.arange(len(fitted))).combine_chunks())
                files[_vocabulary_file(index)] = data = sink.getvalue()
                entry["vocabulary_sha256"] = hashlib.sha256(data).hexdigest()
            elif isinstance(fitted, Moments):
                entry["moments"] = fitted._asdict()
            elif fitted is not None:
                entry["boundaries"] = fitted.tolist()
            entries.append(entry)
        return {"format": FORMAT, "version": VERSION, "features": entries}, files

    def _make_layout(self) -> Layout:
        columns: list[Column] = []
        for name, feature in self.features.items():
            if isinstance(feature, Numeric):
                columns.append(Column(name, "float32"))
                continue
            assert isinstance(feature, Categorical)
            widths = (feature.length,) if name in self.multi else ()
            if feature.indicator and self.sizes[name] > MOST_INDICATOR:
                raise FeatureError(
                    f"feature {name!r} has {self.sizes[name]:,} ids, and an indicator at most {MOST_INDICATOR:,}. "
                    "Leave indicator out to get ids, or keep fewer values."
                )
            if feature.indicator:
                columns.append(Column(name, "float32", (self.sizes[name],)))
            else:
                columns.append(Column(name, "int32", (), widths, (None,) * len(widths)))
                if feature.weights:
                    columns.append(Column(f"{name}_weights", "float32", (), widths, (None,) * len(widths)))
        outputs = []
        for index, column in enumerate(columns):
            outputs.append(Output(column.name, "padded", (index,)))
            outputs += [Output(f"{column.name}_lengths", "lengths", (index,))] * bool(column.widths)
        for name, count in Counter(output.name for output in outputs).items():
            if count > 1:
                raise FeatureError(f"two features would give the key {name!r}. Rename one.")
        return Layout(tuple(columns), tuple(outputs))

    def _apply_in_spark(self, frame: Any, keep: list[str]) -> Any:
        from pyspark.sql import types as T

        from ._spark_inputs import SparkInputs

        columns = self._layout.columns
        for name in {column.name for column in columns}.intersection(keep):
            raise FeatureError(
                f"{name!r} is both kept and a feature. Give the feature another name, and column={name!r}."
            )
        types = [frame.schema[position_of(frame.columns, name)].dataType for name in keep]
        for column in columns:
            type = T.IntegerType() if column.dtype == "int32" else T.FloatType()
            types.append(T.ArrayType(type) if column.widths or column.inner else type)
        schema = T.StructType([T.StructField(f"o{index}", type) for index, type in enumerate(types)])
        inputs = self._encoder.inputs()
        sent = [{"key": pa.int64(), "number": pa.float64()}.get(i.want) if not i.multi else None for i in inputs]
        packs = plan_packs([pa.null() if type is None else type for type in (*sent, *[None] * len(keep))])
        task = shipped(functools.partial(_encode_partition, packs=packs, encoder=self._encoder, columns=columns))
        encoded = SparkInputs(frame).select(inputs, keep).selectExpr(*pack_sql(packs)).mapInArrow(task, schema)
        return encoded.toDF(*keep, *(column.name for column in columns))


def load(path: str | os.PathLike[str], *, filesystem: Any = None) -> Transform:
    """The transform that `Transform.save` wrote. It needs no Spark. Raises `DatasetError` if it is damaged."""
    folder = folder_at(path, filesystem)
    body = folder.read_json(NAME, FORMAT, VERSION)
    features, fitted = {}, {}
    for index, entry in enumerate(body["features"]):
        name = entry["name"]
        features[name] = from_dict(name, entry["definition"])
        if "vocabulary_sha256" in entry:
            data = folder.read_checked(_vocabulary_file(index), entry["vocabulary_sha256"])
            fitted[name] = pa.ipc.open_file(data).read_all()
        elif "moments" in entry:
            fitted[name] = Moments(**entry["moments"])
        elif "boundaries" in entry:
            fitted[name] = np.array(entry["boundaries"], np.float64)
    return Transform(features, frozenset(e["name"] for e in body["features"] if e["multi"]), fitted)


def _vocabulary_file(index: int) -> str:
    return f"vocabulary-{index}.arrow"


def _without_values(feature: Feature) -> Feature:
    """A given vocabulary lives on in its table, so its definition only needs to say that it was given."""
    return dataclasses.replace(feature, values=()) if getattr(feature, "values", None) else feature  # type: ignore[call-arg]


def _encode_partition(
    batches: Iterator[pa.RecordBatch], packs: Packs, encoder: Encoder, columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context, count, rows = TaskContext.get(), len(encoder.inputs()), 0
    for batch in unpacked(batches, packs):
        encoded = encoder.encode(batch.columns[:count], Place(rows, context.partitionId() if context else None))
        arrays = [*batch.columns[count:], *(_to_arrow(encoded[column.name]) for column in columns)]
        yield pa.record_batch(arrays, names=[f"o{index}" for index in range(len(arrays))])
        rows += batch.num_rows


def _to_arrow(ragged: Ragged) -> pa.Array:
    values = pa.array(ragged.values.reshape(-1))
    if not ragged.offsets and ragged.values.ndim == 1:
        return values
    lengths = np.diff(ragged.offsets[0]) if ragged.offsets else np.full(ragged.rows, ragged.values.shape[1])
    return nested(values, lengths).cast(pa.list_(values.type))
