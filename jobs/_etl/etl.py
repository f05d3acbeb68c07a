"""The Spark half of a job: read, infer, split, fit and store."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as F

from tensorspan import bridge
from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._arrow.schema import is_list
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.features import Crossed, Hashed, Transform, Vocabulary
from tensorspan.bridge.features._kinds import Feature, columns_of, from_dict, to_dict

from .._assembly.inputs import Inputs, check_suited
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config, read_config
from .._reading.read import read_table
from .._reading.table import Request, Table
from .._run import Run
from .._store import prepared as _prepared
from .._store.output import PREPARED
from . import split as _split
from .choose import choose_features
from .labels import Classes, checked_target, target_columns, target_wants
from .profile import is_number


def run_etl(
    spark: Any, source: Any, folder: Folder, scratch: str, config: Config, earlier: Run | None, console: Console
) -> None:
    data, before = config.data, earlier._about["data"] if earlier else {}
    wants, of_target = before.get("columns") or _wants(config.features), target_wants(data)
    # The split's and the group's columns are typed even if they are dropped.
    keys = dict.fromkeys(filter(None, (config.split.by, config.split.time, data.group)), "any")
    request = Request(
        data, scratch, console, tuple(of_target), keys | wants | of_target, "text" if earlier else "infer"
    )
    table = read_table(spark, source, request)
    if earlier:
        features = {name: from_dict(name, entry) for name, entry in before["features"].items()}
        _check_names(table, config, features)
        known = before["classes"] and Classes(**before["classes"])
        classes, reading = checked_target(table, data, console, known), wants
        unused = [name for name in table.names if name not in (*wants, *of_target, *data.drop)]
        left_out = dict.fromkeys(unused, "the earlier run didn't use it")
    else:
        _check_names(table, config, config.features)
        classes = checked_target(table, data, console)
        label = target_columns(table, data, classes)["label"] if classes else F.lit(False).alias("label")
        features, left_out = choose_features(table, label, config, console)
        reading = {name: _want(table.arrow_types[name], wants.get(name)) for name in columns_of(features)}

    check_suited(config.model, features)
    columns = columns_of(features)
    parts = [_arranged(table, classes, columns, config, None)]
    for name, other in (("valid", data.valid), ("test", data.test)):
        if other is not None:
            grouped = {data.group: "any"} if data.group else {}
            held = read_table(spark, other, replace(request, wants=grouped | reading | of_target, others="text"))
            parts.append(_arranged(held, checked_target(held, data, console, classes), columns, config, name))

    with contextlib.ExitStack() as stack:
        sets: dict[str, Any] = {}
        counts: dict[str, dict[str, Any]] = {}
        for part in parts:
            stack.callback(part.persist(StorageLevel.DISK_ONLY).unpersist)
            positive = F.count_if("label") if classes else F.lit(None)
            for name, count, positives in part.groupBy("set").agg(F.count("*"), positive).collect():
                sets[name], counts[name] = part.where(F.col("set") == name), {"rows": count, "positives": positives}
        counts = _checked(counts, config, classes)

        inner = [f"f{index}" for index in range(len(columns))]
        training = sets["train"].select(*inner).toDF(*columns)
        transform = earlier.transform.extend(training) if earlier else bridge.features.fit(training, features)
        _describe(transform, left_out, counts, classes, data.label, console)
        dtypes = {"label": "float64" if data.task == "regression" else "float32", "weight": "float32", "group": "int64"}
        longest = max([*columns, *transform.spec], key=len)  # so that these names clash with none
        taken = {key: f"{longest}_{key}" for key in dtypes if key in parts[0].columns}
        spec = Inputs(transform).spec() | {key: bridge.Tensor(name, dtype=dtypes[key]) for key, name in taken.items()}
        for name in counts:
            ordered = sets[name].orderBy(*_split.ORDER).select(*inner, *taken).toDF(*columns, *taken.values())
            encoded = transform.apply(ordered, keep=list(taken.values()))
            counts[name]["digest"] = bridge.materialize(encoded, folder.path(name), spec, filesystem=folder.fs).digest
    transform.save(folder.path("features"), filesystem=folder.fs)
    about = {
        "format": _prepared.FORMAT,
        "version": _prepared.VERSION,
        "config": config.given,
        "classes": classes and classes._asdict(),
        "types": before.get("types") or {name: _item_type(table.arrow_types[name]) for name in columns},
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


def _item_type(type: pa.DataType) -> str | None:
    """The type that a column's values get back when they are read from a vocabulary, if it isn't text."""
    type = type.value_type if is_list(type) else type
    return str(type) if pa.types.is_primitive(type) and not pa.types.is_temporal(type) else None


def _check_names(table: Table, config: Config, features: Mapping[str, Feature]) -> None:
    data, split = config.data, config.split
    for name in data.drop:
        if name not in table.names:
            table.column(name, "to drop")
    roles = {"for the label": data.label, "for the weight": data.weight, "for the group": data.group}
    for role, given in (roles | {"to split by": split.by or split.time}).items():
        if given is not None:
            table.column(given, role)
    barred = dict.fromkeys(data.drop, "dropped") | {data.weight: "the weight", data.label: "the label"}
    for name in columns_of(features):
        table.column(name, "for a feature")
        if name in barred:
            raise JobError(f"a feature reads {name!r}, which is {barred[name]}. Change one.")


def _arranged(table: Table, classes: Classes | None, columns: list[str], config: Config, fixed: str | None) -> Any:
    """The columns as `f<i>`, the target's, `set`, and the order. All rows go to the set `fixed`, if it is given."""
    types, split, data = table.arrow_types, config.split, config.data
    key = None if fixed or data.valid else split.by or split.time
    names, target = [*columns, *([key] if key else [])], target_columns(table, data, classes)
    picked = [F.col(table.column(name, "for a feature")).alias(f"f{index}") for index, name in enumerate(names)]
    content = [(f"f{index}", types[name]) for index, name in enumerate(names)]
    content += [(name, type) for name, type in (("weight", pa.float64()), ("group", pa.int64())) if name in target]
    frame = _split.ranked(table.frame.select(*picked, *target.values()), content)
    if fixed or data.valid:
        where = F.lit(fixed or "train")
    else:
        where = _split.set_of(split, f"f{len(columns)}" if key else None, types[key] if key else None)
        if data.test:  # the test rows come from elsewhere
            where = F.when(where == "test", "train").otherwise(where)
    return _split.downsampled(frame.select("*", where.alias("set")), split.negatives)


def _checked(counts: dict[str, dict[str, Any]], config: Config, classes: Classes | None) -> dict[str, dict[str, Any]]:
    split, data = config.split, config.data
    if "none" in counts:
        raise JobError(
            f"the split's column {split.time!r} is missing in {counts['none']['rows']:,} row(s). Fill it in."
        )
    tested = data.test or (not data.valid and (split.test is not None if split.time else split.shares[1] > 0))
    wanted = ["train", "valid", "test"][: 3 if tested else 2]
    for name in wanted:
        rows, positives = (counts.get(name, {}).get(key, 0) for key in ("rows", "positives"))
        if not (0 < positives < rows if classes else rows):
            found = f"{rows:,} row(s), {positives:,} of them positive, and needs both classes" if classes else "no rows"
            raise JobError(f"the {name} set has {found}. Give more data, or change [split] in the config.")
    return {name: counts[name] for name in wanted}


def _describe(
    transform: Transform,
    left_out: Mapping[str, str],
    counts: Mapping[str, Any],
    classes: Classes | None,
    label: str | None,
    console: Console,
) -> None:
    uses: dict[str, list[str]] = {}
    for name, feature in transform.features.items():
        uses.setdefault(feature.column or name, []).append(transform._described(name))
    if label is not None:
        meaning = (
            f"with {classes.positive!r} as positive and {classes.negative!r} as negative" if classes else "a number"
        )
        console.say(f"label: {label!r}, {meaning}")
    console.say("columns:")
    described = [[name, " + ".join(texts)] for name, texts in uses.items()]
    console.table(described + [[name, f"left out: {reason}"] for name, reason in left_out.items()])
    shares = {name: f" ({c['positives'] / c['rows']:.1%} positive)" if classes else "" for name, c in counts.items()}
    console.say("rows: " + ", ".join(f"{name} {counts[name]['rows']:,}{share}" for name, share in shares.items()))
