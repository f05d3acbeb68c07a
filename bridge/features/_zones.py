"""Check time zones. The parts of a time are taken in UTC if it has a zone, and otherwise by its wall clock.

Spark silently converts between the two kinds by the session's zone: `toPandas` drops the zone, and reading a CSV adds
one. So one kind can replace the other only if the sessions are in UTC.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .._arrow.lists import decoded, is_string, unnested
from .._arrow.schema import is_list, plain
from .._arrow.values import count_true
from .._base.errors import FeatureError
from .._base.spark import session_setting
from ._kinds.base import Input

if TYPE_CHECKING:
    from pyspark.sql import SparkSession
    from pyspark.sql.types import DataType

UTC_NAMES = {"UTC", "UCT", "GMT", "Z", "Zulu", "Universal", "+00:00", "UTC+0", "GMT+0", "GMT0"}
OFFSET = r"[T ].*[+-]\d\d(:?\d\d)?$"
ZERO_OFFSET = r"[+-]00(:?00)?$"


class TimeZoneInfo(NamedTuple):
    """Whether a column's times had a zone when its features were fitted, and the zone of that session."""

    has_zone: bool
    session_zone: str


def time_zones_of(
    session: SparkSession | None, fields: Mapping[str, pa.Field], inputs: Iterable[Input]
) -> dict[str, TimeZoneInfo]:
    """Record the zone information for each column of dates or times from which a feature takes a part."""
    zone = zone_of(session)
    types = {input.column: item_type(fields[input.column].type) for input in inputs if input.part}
    return {column: TimeZoneInfo(_has_zone(type), zone) for column, type in types.items() if pa.types.is_temporal(type)}


def zone_of(session: SparkSession | None) -> str:
    """Return the session's time zone. The default is the active session's, or UTC if this process has none."""
    if session is None and "pyspark.sql" in sys.modules:
        session = sys.modules["pyspark.sql"].SparkSession.getActiveSession()
    if session is None:
        return "UTC"
    if zone := session_setting(session, "spark.sql.session.timeZone"):
        return zone
    return str(session.sql("SELECT current_timezone()").collect()[0][0])


def wall_clock_type(zone_info: TimeZoneInfo | None, type: DataType) -> str | None:
    """Return the SQL type that removes the zone from a column that has gained one since fitting, or else None."""
    casts = {"timestamp": "TIMESTAMP_NTZ", "array<timestamp>": "ARRAY<TIMESTAMP_NTZ>"}
    return None if zone_info is None or zone_info.has_zone else casts.get(type.simpleString())


def time_as_fitted(column: str, zone_info: TimeZoneInfo, sql: str, type: DataType, session: SparkSession) -> str:
    """Wrap the SQL for a column of times in any cast that lets a transform read it without knowing the session."""
    if "timestamp_ntz" in type.simpleString():
        check_time_type(column, zone_info, pa.timestamp("us"), session)
    wall_clock = wall_clock_type(zone_info, type)
    return sql if wall_clock is None else f"CAST({sql} AS {wall_clock})"


def check_time_type(
    column: str, zone_info: TimeZoneInfo, type: pa.DataType, session: SparkSession | None = None
) -> None:
    """Refuse times that have gained or lost a zone, unless every zone that they may be in is UTC."""
    type = item_type(type)
    if not pa.types.is_timestamp(type) or _has_zone(type) == zone_info.has_zone:
        return
    zones = [zone_of(session), zone_info.session_zone, type.tz or "UTC"]
    zone = next((zone for zone in zones if zone.removeprefix("Etc/") not in UTC_NAMES), None)
    if zone is not None and zone_info.has_zone:
        raise FeatureError(
            f"column {column!r} has times without a zone, and its feature was fitted on times with one. They may be "
            f"in {zone}, or in UTC. Give them their zone: in pandas with frame[{column!r}].dt.tz_localize({zone!r}), "
            "in Spark with a cast to TIMESTAMP, and in text with an offset."
        )
    if zone is not None:
        raise _gained_zone_error(column, zone)


def check_times(column: str, zone_info: TimeZoneInfo, array: pa.Array) -> None:
    """Check an array's times as `check_time_type` does, also if they are ISO 8601 text."""
    array = decoded(array)
    if is_list(array.type):
        array = decoded(unnested(array)[1])
    if array.null_count == len(array):
        return
    if is_string(array.type):
        array = _parsed(column, zone_info, array.cast(pa.large_string()))
    check_time_type(column, zone_info, array.type)


def item_type(type: pa.DataType) -> pa.DataType:
    """Return a list type's item type, or any other type itself, without its encoding."""
    type = plain(type)
    return plain(type.value_type) if is_list(type) else type


def _parsed(column: str, zone_info: TimeZoneInfo, text: pa.Array) -> pa.Array:
    """Parse ISO 8601 text as timestamps. Other text is returned unchanged, and is refused later when it is read."""
    if not zone_info.has_zone:  # Check now, because parsing discards the offsets.
        is_shifted = pc.and_not(pc.match_substring_regex(text, OFFSET), pc.match_substring_regex(text, ZERO_OFFSET))
        if count_true(is_shifted):
            raise _gained_zone_error(column, f"the zone of {text.filter(is_shifted)[0].as_py()!r}")
    for type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(type)
    return text


def _gained_zone_error(column: str, zone: str) -> FeatureError:
    return FeatureError(
        f"column {column!r} has times with a zone, and its feature was fitted on times without one. Their wall clock "
        f"may be that of {zone}, or of UTC. Take the zone off: in pandas with "
        f"frame[{column!r}].dt.tz_convert(zone).dt.tz_localize(None), and in Spark with a cast to TIMESTAMP_NTZ."
    )


def _has_zone(type: pa.DataType) -> bool:
    return pa.types.is_timestamp(type) and type.tz is not None
