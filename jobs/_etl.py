"""The Spark half of a job: read, infer, split, fit and store."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as F

from tensorspan import bridge
from tensorspan.bridge._lists import is_string
from tensorspan.bridge._spark import SparkSource
from tensorspan.bridge._storage import Folder
from tensorspan.bridge.features import Crossed, Hashed, Numeric, Transform, Vocabulary
from tensorspan.bridge.features._fit import check_references
from tensorspan.bridge.features._kinds import FIRST, Feature, columns_of, from_dict, to_dict

from . import _infer, _prepared, _split
from ._config import Config, read_config
from ._console import Console
from ._errors import JobError
from ._inputs import Inputs
from ._labels import Classes, find_classes, label_text
from ._output import PREPARED
from ._profile import is_number, profile
from ._read import read_table
from ._run import Run
from ._table import Request, Table

Types = dict[str, pa.DataType]


def run_etl(
    spark: Any,
    source: Any,
    folder: Folder,
    scratch: str,
    config: Config,
    earlier: Run | None,
    console: Console,
) -> None:
    data, label = config.data, str(config.data.label)
    before = earlier._about["data"] if earlier else {}
    wants = before.get("columns") or _wants(config.features)
    # The split's column is typed even if it is dropped.
    typed = {key: "any" for key in (config.split.by, config.split.time) if key} | wants | {label: "text"}
    table = read_table(spark, source, Request(data, scratch, console, (label,), typed, "text" if earlier else "infer"))
    if earlier:
        features = {name: from_dict(name, entry) for name, entry in before["features"].items()}
        _check_names(table, config, features)
        classes, reading = find_classes(table, label, data.positive, Classes(**before["classes"])), wants
        left_out = {
            name: "the earlier run didn't use it" for name in table.names if name not in (*wants, label, *data.drop)
        }
    else:
        _check_names(table, config, config.features)
        classes, types = find_classes(table, label, data.positive), _types(table)
        rows = table.frame.select("*", (label_text(table, label) == classes.positive).alias("label"))
        features, left_out = _choose(table, rows, types, config, console)
        reading = {name: _want(types[name], wants.get(name)) for name in columns_of(features)}

    columns = columns_of(features)
    parts = [_arranged(table, label, classes, columns, config, None)]
    for name, other in (("valid", data.valid), ("test", data.test)):
        if other is not None:
            held = read_table(
                spark, other, Request(data, scratch, console, (label,), reading | {label: "text"}, "text")
            )
            parts.append(
                _arranged(held, label, find_classes(held, label, data.positive, classes), columns, config, name)
            )

    with contextlib.ExitStack() as stack:
        sets: dict[str, Any] = {}
        counts: dict[str, dict[str, Any]] = {}
        for part in parts:
            stack.callback(part.persist(StorageLevel.DISK_ONLY).unpersist)
            for name, count, positives in part.groupBy("set").agg(F.count("*"), F.count_if("label")).collect():
                sets[name], counts[name] = (
                    part.where(F.col("set") == name),
                    {"rows": count, "positives": positives},
                )
        counts = _checked(counts, config)

        inner = [f"f{index}" for index in range(len(columns))]
        training = sets["train"].select(*inner).toDF(*columns)
        transform = earlier.transform.extend(training) if earlier else bridge.features.fit(training, features)
        _describe(transform, left_out, counts, classes, label, console)
        taken = max([*columns, *transform.spec], key=len) + "_label"  # longer than any name, so it clashes with none
        spec = Inputs(transform).spec() | {"label": bridge.Tensor(taken, dtype="float32")}
        for name in counts:
            ordered = sets[name].orderBy(*_split.ORDER).select(*inner, "label").toDF(*columns, taken)
            dataset = bridge.materialize(
                transform.apply(ordered, keep=[taken]), folder.path(name), spec, filesystem=folder.fs
            )
            counts[name]["digest"] = dataset.digest
    transform.save(folder.path("features"), filesystem=folder.fs)
    about = {
        "format": _prepared.FORMAT,
        "version": _prepared.VERSION,
        "config": config.given,
        "classes": classes._asdict(),
        "columns": reading,
        "features": read_config({"features": {name: to_dict(f) for name, f in features.items()}}).given["features"],
        "left_out": left_out,
        "sets": counts,
    }
    folder.write_json(PREPARED, about)


def _wants(features: Mapping[str, Feature]) -> dict[str, str]:
    """What the configured features need of their columns, so that text is typed to suit."""
    wants = {}
    for name, feature in features.items():
        delimited = getattr(feature, "delimiter", None)
        if isinstance(feature, Crossed):
            continue
        keyed = isinstance(feature, Vocabulary | Hashed)
        want = "time" if feature.part else "text" if delimited else "category" if keyed else "number"
        if want != "category" or (feature.column or name) not in wants:
            wants[feature.column or name] = want
        if weights := getattr(feature, "weights", None):
            wants[weights] = "text" if delimited else "number"
    return wants


def _want(type: pa.DataType, configured: str | None) -> str:
    """How later files must read a column, to agree with this one."""
    if is_string(type):
        return "text"
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        return "time"
    return configured or ("number" if is_number(type) else "category")


def _types(table: Table) -> Types:
    return {name: field.type for name, field in zip(table.names, SparkSource(table.frame).schema, strict=False)}


def _check_names(table: Table, config: Config, features: Mapping[str, Feature]) -> None:
    label = str(config.data.label)
    table.column(label, "for the label")
    for name in config.data.drop:
        if name not in table.names:
            table.column(name, "to drop")
    for name in filter(None, (config.split.by, config.split.time)):
        table.column(name, "to split by")
    for name in columns_of(features):
        table.column(name, "for a feature")
        if name == label or name in config.data.drop:
            raise JobError(
                f"a feature reads {name!r}, which is {'the label' if name == label else 'dropped'}. Change one."
            )


def _choose(
    table: Table, rows: Any, types: Types, config: Config, console: Console
) -> tuple[dict[str, Feature], dict[str, str]]:
    """The features, by name so that the columns' order doesn't matter, and why other columns were left out."""
    used = columns_of(config.features)
    # A column that only a cross reads still gets a feature of its own.
    settled = columns_of({name: f for name, f in config.features.items() if not isinstance(f, Crossed)})
    left_out, candidates = {}, []
    for name in table.names:
        if name == config.data.label or name in config.data.drop:
            continue
        reason = (
            "it is a partition column"
            if name in table.partitions and name not in used
            else _infer.unusable(types[name])
        )
        if reason is None:
            candidates.append(name)
        elif name not in used:
            left_out[name] = reason
    features = dict(config.features)
    profiles = (
        profile(rows, [(table.column(name, "to read"), types[name]) for name in candidates]) if candidates else []
    )
    for name, found in zip(candidates, profiles, strict=True):
        if name not in used and (reason := _infer.useless(name, types[name], found)):
            left_out[name] = reason
            continue
        if found.decides_label:
            console.warn(f"column {name!r} all but gives the label away. If it is known only afterwards, --drop it.")
        for key, feature in () if name in settled else _infer.infer(name, types[name], found).items():
            while key in features or (key != name and key in table.names):
                key += "_"
            features[key] = feature
    if not features:
        reasons = "".join(f"; {name!r}: {reason}" for name, reason in left_out.items())
        raise JobError(f"{table.source} has no column to learn from{reasons}. Name features in the config.")
    check_references(features)
    return dict(sorted(features.items())), left_out


def _arranged(table: Table, label: str, classes: Classes, columns: list[str], config: Config, fixed: str | None) -> Any:
    """The columns as `f<i>`, `label`, `set`, and the order. All rows go to the set `fixed`, if it is given."""
    types, split, data = _types(table), config.split, config.data
    key = None if fixed or data.valid else split.by or split.time
    names = [*columns, *([key] if key else [])]
    picked = [F.col(table.column(name, "for a feature")).alias(f"f{index}") for index, name in enumerate(names)]
    frame = table.frame.select(*picked, (label_text(table, label) == classes.positive).alias("label"))
    frame = _split.ranked(frame, [(f"f{index}", types[name]) for index, name in enumerate(names)])
    if fixed or data.valid:
        where = F.lit(fixed or "train")
    else:
        where = _split.set_of(split, f"f{len(columns)}" if key else None, types[key] if key else None)
        if data.test:  # the test rows come from elsewhere
            where = F.when(where == "test", "train").otherwise(where)
    return _split.downsampled(frame.select("*", where.alias("set")), split.negatives)


def _checked(counts: dict[str, dict[str, Any]], config: Config) -> dict[str, dict[str, Any]]:
    split, data = config.split, config.data
    if "none" in counts:
        raise JobError(
            f"the split's column {split.time!r} is missing in {counts['none']['rows']:,} row(s). Fill it in."
        )
    tested = data.test or (not data.valid and (split.test is not None if split.time else split.shares[1] > 0))
    wanted = ["train", "valid", "test"][: 3 if tested else 2]
    for name in wanted:
        rows, positives = (counts.get(name, {}).get(key, 0) for key in ("rows", "positives"))
        if not 0 < positives < rows:
            raise JobError(
                f"the {name} set has {rows:,} row(s), {positives:,} of them positive, and needs both classes. "
                "Give more data, or change [split] in the config."
            )
    return {name: counts[name] for name in wanted}


def _describe(
    transform: Transform,
    left_out: Mapping[str, str],
    counts: Mapping[str, Any],
    classes: Classes,
    label: str,
    console: Console,
) -> None:
    uses: dict[str, list[str]] = {}
    for name, feature in transform.features.items():
        kind, count = to_dict(feature)["kind"], transform.sizes.get(name, FIRST) - FIRST
        if isinstance(feature, Numeric):
            text = f"numeric ({feature.scale})"
        elif isinstance(feature, Vocabulary):
            text = f"categorical ({count:,} values{', several a row' * (name in transform.multi)})"
        else:
            text = f"{feature.part or kind} ({count:,} buckets)"
        uses.setdefault(feature.column or name, []).append(text)
    console.say(f"label: {label!r}, with {classes.positive!r} as positive and {classes.negative!r} as negative")
    console.say("columns:")
    described = [[name, " + ".join(texts)] for name, texts in uses.items()]
    console.table(described + [[name, f"left out: {reason}"] for name, reason in left_out.items()])
    console.say(
        "rows: "
        + ", ".join(f"{n} {c['rows']:,} ({c['positives'] / c['rows']:.1%} positive)" for n, c in counts.items())
    )
