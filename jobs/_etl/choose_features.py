"""Choose a table's features: those that the config names, and inferred ones for the other columns."""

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
    """Return the columns for which a feature could be inferred, and the reason why each other one is left out."""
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
    """Return the reason for each profiled column that is left out. A column that the config names is always kept."""
    used = columns_of(config.features)
    reasons = {}
    copies = {}
    has_other_columns = bool(used)
    for name, profile in profiles.items():
        if name in used:
            continue
        reasons[name] = infer.uninformative_reason(name, table.arrow_types[name], profile)
        if not reasons[name] and profile.copied_label:
            copies[name] = profile.copied_label
        elif not reasons[name]:
            has_other_columns = True
    # If a copy of the label is all there is to learn from, the user must have meant to use it.
    if has_other_columns:
        reasons |= {name: f"it is a copy of the label {label!r}" for name, label in copies.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def expected_columns(candidates: Sequence[str], config: Config) -> list[str]:
    """Return the columns that features would read if no candidate were left out, in the features' order."""
    configured = _configured_columns(config)
    placeholders = {name: Numeric(name) for name in candidates if name not in configured}
    return list(columns_of(dict(sorted((placeholders | config.features).items()))))


def warn_of_columns(profiles: Mapping[str, Profile], config: Config, console: Console) -> None:
    """Warn of columns that leak the label, and of numbers that look like a spreadsheet's dates."""
    configured = _configured_columns(config)
    for name, profile in profiles.items():
        is_inferred = name not in configured
        if profile.decides_label or (profile.copied_label and is_inferred):
            console.warn(f"column {name!r} all but gives the label away. If it is known only afterwards, --drop it.")
        if is_inferred and infer.looks_like_date_serials(name, profile):
            console.warn(
                f"column {name!r} is read as numbers, and they look like a spreadsheet's dates, such as "
                f"{profile.low:g}. Save them as 2024-01-31, or name the column's feature in the config."
            )


def choose_features(
    table: Table, profiles: Mapping[str, Profile], left_out: Mapping[str, str], config: Config
) -> dict[str, Feature]:
    """Return the configured and the inferred features, sorted by name so that the columns' order doesn't matter."""
    configured = _configured_columns(config)
    features = dict(config.features)
    for name, profile in profiles.items():
        if name in configured:
            continue
        for key, feature in infer.infer(name, table.arrow_types[name], profile).items():
            while key in features or (key != name and key in table.names):
                key += "_"
            features[key] = feature
    if not features:
        reasons = "".join(f"; {name!r}: {reason}" for name, reason in left_out.items())
        raise JobError(f"{table.source} has no column to learn from{reasons}. Name features in the config.")
    check_references(features)
    return dict(sorted(features.items()))


def _configured_columns(config: Config) -> set[str]:
    """Return the columns that get no inferred feature. One that only a cross reads still gets a feature of its own."""
    not_crossed = {name: feature for name, feature in config.features.items() if not isinstance(feature, Crossed)}
    return set(columns_of(not_crossed))
