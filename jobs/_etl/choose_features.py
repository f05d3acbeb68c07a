"""Settle a table's features: those that the config names, and inferred ones for the other columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorspan.bridge.features import Crossed, Numeric
from tensorspan.bridge.internal import Feature, check_references, columns_of

from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._io.table import Table
from . import infer
from .profile import Profile


def candidates_of(table: Table, config: Config) -> tuple[list[str], dict[str, str]]:
    """The columns that a feature could be inferred for, and why others are left out."""
    used = columns_of(config.features)
    left_out = {}
    candidates = []
    for name in table.names:
        if name in (*config.data.every_label, config.data.weight, *config.data.drop):
            continue
        reason = infer.unsupported_type_reason(table.arrow_types[name])
        if name in table.partitions and name not in used:
            reason = "it is a partition column"
        elif infer.is_pandas_index(name, table.names) and name not in used:
            reason = "it is the index that pandas stored"
        if reason is None:
            candidates.append(name)
        elif name not in used:
            left_out[name] = reason
    return candidates, left_out


def useless_columns(table: Table, profiles: Mapping[str, Profile], config: Config) -> dict[str, str]:
    """Return why each of the profiled columns is left out, if it is. One that the config names never is."""
    used = columns_of(config.features)
    inferred = {name: found for name, found in profiles.items() if name not in used}
    reasons = {
        name: infer.uninformative_reason(name, table.arrow_types[name], found) for name, found in inferred.items()
    }
    copies = {name: found.copied_label for name, found in inferred.items() if found.copied_label and not reasons[name]}
    # Where there is nothing else to learn from, the user can only have meant the copy.
    if used or any(not reason and name not in copies for name, reason in reasons.items()):
        reasons |= {name: f"it is a copy of the label {label!r}" for name, label in copies.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def expected_columns(candidates: Sequence[str], config: Config) -> list[str]:
    """Return the columns that features would read if no candidate were left out, in the features' order."""
    settled = _configured_columns(config)
    stand_ins = {name: Numeric(name) for name in candidates if name not in settled}
    return list(columns_of(dict(sorted((stand_ins | config.features).items()))))


def warn_of_columns(profiles: Mapping[str, Profile], config: Config, console: Console) -> None:
    settled = _configured_columns(config)
    for name, found in profiles.items():
        is_inferred = name not in settled
        if found.decides_label or (found.copied_label and is_inferred):
            console.warn(f"column {name!r} all but gives the label away. If it is known only afterwards, --drop it.")
        if is_inferred and infer.looks_like_date_serials(name, found):
            console.warn(
                f"column {name!r} is read as numbers, and they look like a spreadsheet's dates, such as "
                f"{found.low:g}. Save them as 2024-01-31, or name the column's feature in the config."
            )


def choose_features(
    table: Table, profiles: Mapping[str, Profile], left_out: Mapping[str, str], config: Config
) -> dict[str, Feature]:
    """Return the features of the config and of the profiled columns, by name, so that their order doesn't matter."""
    settled = _configured_columns(config)
    features = dict(config.features)
    for name, found in profiles.items():
        for key, feature in () if name in settled else infer.infer(name, table.arrow_types[name], found).items():
            while key in features or (key != name and key in table.names):
                key += "_"
            features[key] = feature
    if not features:
        reasons = "".join(f"; {name!r}: {reason}" for name, reason in left_out.items())
        raise JobError(f"{table.source} has no column to learn from{reasons}. Name features in the config.")
    check_references(features)
    return dict(sorted(features.items()))


def _configured_columns(config: Config) -> set[str]:
    """Return those for which nothing is inferred. A column that only a cross reads still gets a feature of its own."""
    return set(columns_of({name: own for name, own in config.features.items() if not isinstance(own, Crossed)}))
