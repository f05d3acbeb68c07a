"""Convert records that earlier releases stored to the current format. No other module knows the earlier formats.

Each public function takes a record's JSON and returns it in the current version. The constants below describe stored
files, so they must not change when the current defaults do.
"""

from __future__ import annotations

import re
from typing import Any

Json = dict[str, Any]

# The defaults under which records of version 1 were written. A newer key has the value that matches what they did.
# Keys that can't change a job's weights, such as `device`, are left to the current defaults.
# fmt: off
DEFAULTS_1: Json = {
    "data": {
        "label": None, "positive": None, "task": "binary", "labels": {}, "events": None, "weight": None, "group": None,
        "drop": [], "keep_totals": False, "format": None, "delimiter": None, "encoding": None, "header": None,
        "skip_rows": None, "decimal": None, "date_format": None, "missing": [],
    },
    "split": {"by": None, "time": None, "negatives": 1.0, "last": None},
    "model": {
        "name": "deepfm", "embedding_dim": 16, "embedding_scale": 0.01, "max_norm": None, "hidden": [256, 128],
        "dropout": 0.0, "batch_norm": False, "cross_layers": 3, "cin": [32, 32], "second_hidden": [128],
        "gate_hidden": [128], "heads": 4, "blocks": 1, "experts": 4, "tower_hidden": [64], "user": [], "item": [],
        "temperature": 0.1, "recall_at": [10, 100],
    },
    "optimizer": {
        "name": "adam", "learning_rate": None, "weight_decay": 0.0, "clip_norm": None, "schedule": "constant",
        "anneal": None, "warmup_steps": 0, "frozen": [], "groups": {},
    },
    "train": {
        "batch_size": None, "epochs": 20, "patience": 2, "monitor": None, "seed": 0, "lanes": 8,
        "embedding_updates": "auto", "embedding_l2": 0.0, "unknown_share": None, "sampled_negatives": None,
        "precision": "float32", "portable": False, "plateau_factor": None, "plateau_patience": 1,
        "refit": False, "relative_weights": False, "horizon": 1,
    },
}
RATES_1 = {
    "sgd": 0.1, "momentum": 0.01, "adagrad": 0.05, "adagrad_da": 0.5, "adadelta": 1.0,
    "adam": 0.001, "adamax": 0.002, "nadam": 0.001, "rmsprop": 0.001, "ftrl": 0.5,
}
# fmt: on
EVENT_DEFAULTS_1: Json = {"split": {"last": 1}, "train": {"epochs": 200, "patience": 5}}
EVENT_OPTIMIZER_1: Json = {"learning_rate": 0.002, "weight_decay": 0.3, "anneal": True}
# Keys that a stored config may lack, with the values that match what its job did.
ADDED_KEYS: Json = {
    "model": {"decays": [], "members": 8, "ignore": []},
    "optimizer": {"average": False},
    "train": {"logit_l2": 0.0},
}
KEYS_THAT_FIT_NEVER_USED = ("[train] unknown_share", "[train] sampled_negatives")


def prepared(body: Json) -> Json:
    if body["version"] > 1:
        return body
    given = body["config"]
    config = _full_config(given, _is_after_first_release(body))
    return _data_record(body, config) | {
        "given": given,
        "config": {title: config[title] for title in ("data", "split")},
    }


def run(body: Json) -> Json:
    if body["version"] > 1:
        return body | {"config": _with_added_keys(body["config"])}
    given = body["config"]
    config = _full_config(given, _is_after_first_release(body["data"]))
    checksums = body.get("files_sha256") or {}
    return body | {
        "given": given,
        "config": config,
        "files_sha256": checksums,
        "data": _data_record(body["data"], config),
    }


def started(body: Json, prepared_body: Json | None) -> Json:
    """Migrate a `StartedRecord`. `prepared_body` is the stored record of the job's prepared data, if it exists."""
    if body["version"] > 1:
        return body | {"config": _with_added_keys(body["config"])}
    tables: Json = {"features": {}}
    for name, value in body["identity"].items():
        if match := re.fullmatch(r"\[(\w+)\] (.*)", name, re.DOTALL):
            tables.setdefault(match[1], {})[match[2]] = value
    for rule in (tables["optimizer"], *tables["optimizer"]["groups"].values()):
        rule.update(rule.pop("options"))

    # The identity has a learning rate even if the user gave none, so the default rate counts as not given.
    optimizer = DEFAULTS_1["optimizer"] | tables["optimizer"]
    is_default_optimizer = optimizer == DEFAULTS_1["optimizer"] | {"learning_rate": RATES_1["adam"]}
    after_first_release = "unknown_share" in tables["train"] and (
        prepared_body is None or _is_after_first_release(prepared_body)
    )
    return {
        "config": _fill_config(tables, is_default_optimizer, after_first_release),
        "given": {"features": tables["features"]},
        "parent": body["identity"]["--init-from, by its weights,"],
        "files": body["files"],
        "environment": body.get("environment"),
    }


def checkpoint(body: Json) -> Json:
    """Migrate a checkpoint's description.

    Version 1 stored no arrays in parts, and read its rows in one stripe. The identity that `fit` stored then lacks one
    current key, and has some that `fit` never used.
    """
    identity = {key: value for key, value in body["identity"].items() if key not in KEYS_THAT_FIT_NEVER_USED}
    if "[train] seed" in identity:
        identity.setdefault("[train] portable", False)
    progress = {"stripes": 1} | body["progress"]
    return {"parts": []} | body | {"identity": identity, "progress": progress}


def spark_ml_model(metadata: Json) -> Json:
    """Migrate a saved stage's metadata. Version 1 didn't store the number of classes that the label declared."""
    return {"numClasses": None} | metadata


def _is_after_first_release(data: Json) -> bool:
    """Tell whether a data record is newer than the first release, whose records lack the field `gaps`.

    By default, a job of that release neither annealed its learning rate nor replaced ids with the unknown id.
    """
    return "gaps" in data


def _full_config(given: Json, after_first_release: bool) -> Json:
    """Return the full config of a version 1 job, from the part that the user wrote."""
    tables = {title: dict(given.get(title, {})) for title in DEFAULTS_1}
    if tables["data"].get("events"):
        tables |= {title: defaults | tables[title] for title, defaults in EVENT_DEFAULTS_1.items()}
        tables["optimizer"] = tables["optimizer"] or EVENT_OPTIMIZER_1
    is_default_optimizer = DEFAULTS_1["optimizer"] | tables["optimizer"] == DEFAULTS_1["optimizer"]
    return _fill_config(tables, is_default_optimizer, after_first_release)


def _fill_config(tables: Json, is_default_optimizer: bool, after_first_release: bool) -> Json:
    """Fill in every key of a version 1 config. `is_default_optimizer` means that `[optimizer]` has only defaults."""
    config = {title: defaults | tables.get(title, {}) for title, defaults in DEFAULTS_1.items()}
    data, split, optimizer, train = (config[title] for title in ("data", "split", "optimizer", "train"))

    data["labels"] = {name: {"task": "binary", "weight": 1.0} | label for name, label in data["labels"].items()}
    if data["events"]:
        data["events"] = {"length": 50, "repeats": False} | data["events"]
    for key in ("valid", "test"):
        if split["time"] is None and split.get(key) is None:
            split[key] = 0.1
    if optimizer["anneal"] is None:
        optimizer["anneal"] = after_first_release and is_default_optimizer and train["plateau_factor"] is None
    optimizer["groups"] = {pattern: _fill_rule(rule) for pattern, rule in optimizer["groups"].items()}
    if train["unknown_share"] is None:
        train["unknown_share"] = 0.01 if after_first_release else 0.0
    return _with_added_keys(config | {"optimizer": _fill_rule(optimizer)})


def _with_added_keys(config: Json) -> Json:
    return config | {title: added | config[title] for title, added in ADDED_KEYS.items()}


def _fill_rule(rule: Json) -> Json:
    name = rule.get("name", "adam")
    rate = rule.get("learning_rate") or RATES_1.get(name)
    return {"name": name, "weight_decay": 0.0, **rule, "learning_rate": rate}


def _data_record(data: Json, config: Json) -> Json:
    """Add the fields that version 1 lacks to the record of the ETL's decisions."""
    settings = config["data"]
    kept_every_row = config["split"]["negatives"] == 1 and not settings["events"]
    old_rules = {"missing_words_in_text": True, "date_format_in_utc": settings["date_format"] is not None}
    return data | {
        "habits": (data.get("habits") or _csv_options(data, settings)) | old_rules,
        "gaps": data.get("gaps", {}),
        "splits_by_weight": True,
        "repeats": False if settings["events"] else None,
        "method": 1,
        "input_rows": sum(stored["rows"] for stored in data["sets"].values()) if kept_every_row else None,
    }


def _csv_options(data: Json, settings: Json) -> Json:
    """Derive `CsvOptions` from the config, for data of the first release, which didn't store them."""
    columns = [*data["columns"], settings["label"] or ""]
    is_unicode = (settings["encoding"] or "utf").lower().startswith("utf")
    return {
        "decimal_marks": dict.fromkeys(columns, settings["decimal"]) if settings["decimal"] else {},
        "encoding": None if is_unicode else settings["encoding"],
        "delimiter": "\t" if settings["delimiter"] in ("tab", "\\t") else settings["delimiter"],
    }
