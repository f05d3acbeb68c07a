"""Infer features for the columns that the config doesn't name, from their types, names and profiles."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import pyarrow as pa

from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._arrow.schema import is_list, ml_kind
from tensorspan.bridge._arrow.vector_rows import holds_vectors
from tensorspan.bridge.features import Bucketized, Identity, Numeric, Piecewise, Vector, Vocabulary
from tensorspan.bridge.internal import Feature

from .._io.finite import is_number
from .profile import Profile

QUANTILES = 16
# A numeric column also becomes a category if it has at most this many values, and they are common on average.
MAX_LEVELS = 1024
MIN_ROWS_PER_LEVEL = 20
EPOCH_NANOSECONDS = (6e17, 2.6e18)  # about 1989 to 2052
DATE_SERIALS = (25_569, 55_000)  # a spreadsheet's numbers for the days of 1970 to 2050
DATE_WORDS = {"date", "day", "datetime", "timestamp", "created", "updated", "dob"}
MAX_VOCABULARY_SIZE = 1_000_000
ID_WORDS = {
    "id",
    "ids",
    "uid",
    "uuid",
    "guid",
    "key",
    "code",
    "zip",
    "zipcode",
    "postcode",
    "sku",
    "hash",
    "idx",
    "index",
}
ID_NAMES = {
    "user",
    "item",
    "customer",
    "product",
    "movie",
    "ad",
    "site",
    "app",
    "device",
    "campaign",
    "store",
    "city",
    "country",
}
PARTS = {"hour": 24, "weekday": 7, "month": 13}


def unsupported_type_reason(type: pa.DataType) -> str | None:
    """Return why no feature can be inferred for this type, or None if one can."""
    item = type.value_type if is_list(type) else type
    if pa.types.is_integer(item) or is_string(item) or pa.types.is_boolean(item) or holds_vectors(type):
        return None
    if is_number(type) or pa.types.is_date(type) or pa.types.is_timestamp(type):
        return None
    shown = "its type" if pa.types.is_null(type) else ml_kind(type) or type
    return f"no feature is inferred for {shown}"


def is_pandas_index(name: str, names: Sequence[str]) -> bool:
    """Return whether a column is a stored pandas index.

    In a CSV file it has no name, or the name "Unnamed: 0" if pandas has read that file and saved it again.
    """
    if name == "_c0":
        # Without a header, all columns have such names.
        return not all(re.fullmatch(r"_c\d+", other) for other in names)
    return bool(re.fullmatch(r"__index_level_\d+__|Unnamed: 0(\.\d+)?", name))


def uninformative_reason(name: str, type: pa.DataType, profile: Profile) -> str | None:
    """Return why a model can learn nothing from the column, or None if it may."""
    if not profile.filled:
        return "it is empty"
    if profile.uneven:
        return f"its rows differ in size, {profile.uneven}, so it is not a vector"
    if profile.distinct == 1 and profile.filled == profile.rows:
        return "it is constant"
    if profile.distinct == profile.rows >= 20:
        counts_up = _span(profile) < 1.2 * profile.table_rows
        is_whole_number = is_number(type) and profile.whole
        if is_string(type) or (is_whole_number and (counts_up or _looks_like_id(name, profile))):
            return "it is unique in every row, like a row id"
    return None


def infer(name: str, type: pa.DataType, profile: Profile) -> dict[str, Feature]:
    """Return the features for one column, by name."""
    may_be_huge = profile.distinct > MAX_VOCABULARY_SIZE or is_list(type)
    category = Vocabulary(name, min_count=2, max_size=MAX_VOCABULARY_SIZE if may_be_huge else None)
    if holds_vectors(type):
        return {name: Vector(name, scale="standardized")}
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        parts = [part for part in PARTS if part != "hour" or pa.types.is_timestamp(type)]
        return {f"{name}.{part}": Identity(name, part=part, buckets=PARTS[part]) for part in parts}
    if not is_number(type) or (profile.whole and _looks_like_id(name, profile)):
        return {name: category}
    # A number also becomes a categorical feature, so that it takes part in the pairwise interactions.
    features: dict[str, Feature] = {name: Numeric(name, scale="log" if _is_skewed(profile) else "standardized")}
    if profile.distinct > 2 * QUANTILES:
        features[f"{name}.bucket"] = Bucketized(name, quantiles=QUANTILES)
        features[f"{name}.piecewise"] = Piecewise(name)
    if _has_values_worth_embedding(profile):
        features[f"{name}.value"] = category
    return features


def _is_skewed(profile: Profile) -> bool:
    """Return whether the numbers aren't negative, and the largest is over 128 times a typical one."""
    return (profile.low or 0) >= 0 and math.log2(1 + (profile.high or 0)) > profile.bits + 7


def _has_values_worth_embedding(profile: Profile) -> bool:
    """Return whether a column's numbers are few, or each occur often, or fill their range as codes do."""
    fills_its_range = _span(profile) < 2 * profile.distinct < profile.filled
    is_densely_numbered = profile.whole and profile.distinct > 200 and fills_its_range
    has_levels = profile.distinct <= min(MAX_LEVELS, profile.filled / MIN_ROWS_PER_LEVEL)
    return profile.distinct <= 2 * QUANTILES or has_levels or is_densely_numbered


def looks_like_date_serials(name: str, profile: Profile) -> bool:
    if profile.low is None or profile.high is None:
        return False
    in_range = DATE_SERIALS[0] <= profile.low and profile.high <= DATE_SERIALS[1]
    return in_range and not DATE_WORDS.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    """Split a column's name into lower-case words, at separators and at changes of case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _span(profile: Profile) -> float:
    return (profile.high or 0) - (profile.low or 0) + 1


def _looks_like_id(name: str, profile: Profile) -> bool:
    """Guess from its name and its magnitude whether a column of whole numbers holds ids."""
    words = _words(name)
    joined = "".join(words)
    # A column "campaign" with few values may be a count of campaigns, and it gets a categorical feature anyway.
    names_a_thing = joined.removesuffix("id") in ID_NAMES and (joined.endswith("id") or profile.distinct > 100)
    by_name = names_a_thing or (bool(words) and (words[-1] in ID_WORDS or words[0] == "id"))
    if profile.low and profile.high and EPOCH_NANOSECONDS[0] < profile.low <= profile.high < EPOCH_NANOSECONDS[1]:
        return by_name
    return by_name or max(abs(profile.low or 0), abs(profile.high or 0)) >= 2**53
