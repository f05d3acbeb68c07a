"""Choose a table's features: those that the config names, and inferred ones for the other columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorspan.bridge._arrow.schema import is_list
from tensorspan.bridge.features import Crossed, LabelMean, Numeric, Vocabulary
from tensorspan.bridge.internal import Feature, check_references, columns_of

from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._io.table import Table
from . import infer, small_tables
from .labels import TargetColumns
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
    table: Table,
    profiles: Mapping[str, Profile],
    left_out: Mapping[str, str],
    config: Config,
    targets: TargetColumns | None = None,
) -> dict[str, Feature]:
    """Return the configured and the inferred features, sorted by name so that the columns' order doesn't matter.

    `targets` are given for a small table whose labels a model is to predict. It gets further features.
    """
    features = dict(config.features)

    def add(key: str, feature: Feature) -> None:
        while key in features or (key != feature.column and key in table.names):
            key += "_"
        features[key] = feature

    named_means = [set(feature.columns) for feature in features.values() if isinstance(feature, LabelMean)]
    configured = _configured_columns(config)
    for name, profile in profiles.items():
        if name not in features and any(name in columns for columns in named_means):
            add(name, Vocabulary(name, min_count=2))
        elif name not in configured:
            inferred = infer.infer(name, table.arrow_types[name], profile)
            if targets:
                inferred |= small_tables.finer_pieces(name, profile, inferred)
            for key, feature in inferred.items():
                add(key, feature)
    if targets:
        inferred = {key: feature for key, feature in features.items() if key not in config.features}
        single_valued = {key: f for key, f in inferred.items() if not is_list(table.arrow_types[f.column or key])}
        for key, label_mean in small_tables.label_means(single_valued, profiles, targets):
            if set(label_mean.columns) not in named_means:
                add(key, label_mean)
    if not features:
        reasons = "".join(f"; {name!r}: {reason}" for name, reason in left_out.items())
        raise JobError(f"{table.source} has no column to learn from{reasons}. Name features in the config.")
    check_references(features)
    return dict(sorted(features.items()))


def _configured_columns(config: Config) -> set[str]:
    """Return the columns that get no inferred feature. One that only a cross or a label mean reads still gets one."""
    direct = {name: f for name, f in config.features.items() if not isinstance(f, Crossed | LabelMean)}
    return set(columns_of(direct))
