"""The kinds of feature that a user can ask for."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .._arrow.values import is_number
from .._base.errors import FeatureError, suggestion

PADDING, MISSING, UNSEEN, FIRST = 0, 1, 2, 3  # every categorical feature's reserved ids, and its first own
MOST_IDS = 2**31 - 1 - FIRST
MOST_INDICATOR = 10_000
PARTS = ("hour", "weekday", "day", "month", "year", "days")
COMBINERS = ("sum", "mean", "sqrtn", "rnn", "lstm", "gru", "birnn", "bilstm", "bigru", "attention")


class Input(NamedTuple):
    """What features need from a column: 64-bit `key`s, `number`s, or `weight`s, which may still be text."""

    column: str
    want: str
    part: str | None = None
    delimiter: str | None = None
    multi: bool = False


@dataclass(frozen=True)
class Feature:
    column: str | None = None
    _: KW_ONLY
    part: str | None = None

    def __post_init__(self) -> None:
        _require(self.column is None or isinstance(self.column, str), "column", self.column, "a name")
        _require(self.part in (None, *PARTS), "part", self.part, f"one of {', '.join(PARTS)}")


@dataclass(frozen=True, kw_only=True)
class Numeric(Feature):
    """float32 `(n,)` from `column`, which defaults to the feature's name, or from a `part` of a time.

    `scale` is `"standardized"`, `"raw"`, or `"log"`: sign(x) log(1 + |x|), standardized. Null and NaN
    become `default`, in the column's units, or without one give 0. An infinity becomes the fitted extreme.
    """

    scale: str = "standardized"
    default: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.scale in ("standardized", "raw", "log"), "scale", self.scale, "standardized, raw or log")
        _require(self.default is None or _finite(self.default), "default", self.default, "a finite number")


@dataclass(frozen=True, kw_only=True)
class Categorical(Feature):
    """int32 ids `(n,)`. Id 0 is padding, 1 is missing, 2 is unseen, and a feature's own ids start at 3.

    An array column, or text with a `delimiter`, is multi-valued: ids `(n, longest)` and `<name>_lengths`.
    `length` fixes that width and keeps a row's first values or, for a `sequence`, its last. `weights` names
    a column with a number for each value, given as `<name>_weights`. With `indicator`, the result is instead
    float32 counts `(n, size)`. For models: `dim` gives the feature a table of its own width, `shared` names
    another feature whose ids and table this one uses, and `combiner` pools the values: `sum`, `mean`, `sqrtn`,
    `rnn`, `lstm`, `gru`, `birnn`, `bilstm`, `bigru`, or `attention` against the feature `candidate`.
    """

    delimiter: str | None = None
    length: int | None = None
    sequence: bool = False
    weights: str | None = None
    combiner: str = "mean"
    candidate: str | None = None
    indicator: bool = False
    dim: int | None = None
    shared: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("delimiter", "weights", "shared", "candidate"):
            value = getattr(self, name)
            _require(value is None or (isinstance(value, str) and value != ""), name, value, "some text")
        for name in ("sequence", "indicator"):
            _require(isinstance(getattr(self, name), bool), name, getattr(self, name), "true or false")
        _count("length", self.length, optional=True, most=65_536)
        _count("dim", self.dim, optional=True, most=65_536)
        _require(self.combiner in COMBINERS, "combiner", self.combiner, f"one of {', '.join(COMBINERS)}")
        _require(not (self.part and self.delimiter), "delimiter", self.delimiter, "left out for a part of a time")


@dataclass(frozen=True, kw_only=True)
class Bucketized(Categorical):
    """Numbers cut at `boundaries`, or into at most `quantiles` equally full buckets. A boundary opens its bucket."""

    boundaries: Sequence[float] | None = None
    quantiles: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.boundaries is None) == (self.quantiles is None):
            raise FeatureError("a bucketized feature needs either boundaries or quantiles.")
        _count("quantiles", self.quantiles, optional=True, least=2, most=10_000)
        _require(self.delimiter is None, "delimiter", self.delimiter, "left out: buckets need an array of numbers")
        if self.boundaries is not None:
            cuts = _listed("boundaries", self.boundaries)
            rising = all(map(_finite, cuts)) and all(a < b for a, b in pairwise(cuts))
            _require(rising, "boundaries", self.boundaries, "finite numbers in rising order")
            object.__setattr__(self, "boundaries", tuple(map(float, cuts)))


@dataclass(frozen=True, kw_only=True)
class Identity(Categorical):
    """The whole numbers from 0 to `buckets - 1` as their own categories. Any other number is unseen."""

    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _count("buckets", self.buckets)
        _require(self.delimiter is None, "delimiter", self.delimiter, "left out: use a vocabulary for text")


@dataclass(frozen=True, kw_only=True)
class Hashed(Categorical):
    """Any values, hashed into `buckets`."""

    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _count("buckets", self.buckets)


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Categorical):
    """An id for each of `values`, for each line of `file`, or for each value counted in the data.

    Counted values need `min_count` occurrences, and the `max_size` most frequent are kept. Others are
    unseen or, with `oov_buckets`, hashed into that many ids.
    """

    values: Sequence[Any] | None = None
    file: str | os.PathLike[str] | None = None
    min_count: int = 1
    max_size: int | None = None
    oov_buckets: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _count("min_count", self.min_count)
        _count("max_size", self.max_size, optional=True)
        _count("oov_buckets", self.oov_buckets, least=0)
        if self.values is not None:
            _require(self.file is None, "file", self.file, "left out when values are given")
            object.__setattr__(self, "values", _listed("values", self.values))
        if self.file is not None:
            _require(isinstance(self.file, str | os.PathLike), "file", self.file, "a path")
            object.__setattr__(self, "file", os.fspath(self.file))
        if not self.counted:
            _require(self.min_count == 1, "min_count", self.min_count, "left out for a given vocabulary")

    @property
    def counted(self) -> bool:
        return self.values is None and self.file is None


@dataclass(frozen=True, kw_only=True)
class Crossed(Categorical):
    """Combinations of single values, hashed into `buckets`.

    Each of `columns` is a column or, if one has that name, a bucketized or identity feature.
    """

    columns: Sequence[str]
    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _count("buckets", self.buckets)
        object.__setattr__(self, "columns", _listed("columns", self.columns))
        named = len(self.columns) > 1 and all(isinstance(name, str) for name in self.columns)
        _require(named, "columns", self.columns, "two or more names")
        for name in ("column", "part", "delimiter", "length"):
            _require(getattr(self, name) is None, name, getattr(self, name), "left out of a cross")


KINDS: dict[str, type[Feature]] = {
    kind.__name__.lower(): kind for kind in (Numeric, Bucketized, Identity, Vocabulary, Hashed, Crossed)
}


def to_dict(feature: Feature) -> dict[str, Any]:
    """The form that a config has: the kind, and the options that aren't at their defaults."""
    given = {f.name: value for f in dataclasses.fields(feature) if (value := getattr(feature, f.name)) != f.default}
    return {"kind": type(feature).__name__.lower()} | {
        k: list(v) if isinstance(v, tuple) else v for k, v in given.items()
    }


def from_dict(name: str, entry: Any) -> Feature:
    if isinstance(entry, Feature):
        return entry
    try:
        if not isinstance(entry, Mapping) or not isinstance(entry.get("kind"), str):
            raise FeatureError(f'expected something like {{ kind = "vocabulary" }}, and got {entry!r}.')
        options = dict(entry)
        if (kind := options.pop("kind")) not in KINDS:
            raise FeatureError(f"there is no kind {kind!r}. {suggestion(kind, KINDS)}")
        fields = {field.name: field for field in dataclasses.fields(KINDS[kind])}
        for key in sorted(options.keys() - fields.keys()):
            raise FeatureError(f"the kind {kind} has no option {key!r}. {suggestion(key, fields)}")
        for key, field in fields.items():
            if field.default is dataclasses.MISSING and key not in options:
                raise FeatureError(f"the kind {kind} needs the option {key!r}.")
        return KINDS[kind](**options)
    except FeatureError as error:
        raise FeatureError(f"feature {name!r}: {error}") from None


def columns_of(features: Mapping[str, Feature], only: Sequence[str] | None = None) -> list[str]:
    """The source's columns that the features read, or `only` those of them."""
    names: list[str | None] = []
    for name in features if only is None else only:
        if isinstance(feature := features[name], Crossed):
            for other in feature.columns:
                if not crosses_ids(features, other):
                    names.append(other)
                elif only is not None:  # otherwise that feature has its own turn
                    names.append(features[other].column or other)
        else:
            names.append(feature.column or name)
        names.append(getattr(feature, "weights", None))
    return [name for name in dict.fromkeys(names) if name is not None]


def crosses_ids(features: Mapping[str, Feature], name: str) -> bool:
    return isinstance(features.get(name), Bucketized | Identity)


def _require(holds: bool, option: str, value: Any, expected: str) -> None:
    if not holds:
        raise FeatureError(f"{option} must be {expected}, not {value!r}.")


def _count(option: str, value: Any, *, optional: bool = False, least: int = 1, most: int = MOST_IDS) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool) and least <= value <= most
    _require(whole or (optional and value is None), option, value, f"a whole number from {least} to {most:,}")


def _finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


def _listed(option: str, value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    _require(isinstance(value, list | tuple | range), option, value, "a list")
    return tuple(value)
