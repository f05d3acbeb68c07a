"""Sentinels among numbers, logarithms, and times that have lost their zone."""

import datetime
import math
import sys

import numpy as np
import pytest
from fitting import fit_table
from support import settings

from tensorspan.bridge import features
from tensorspan.bridge.features._kinds.numeric import signed_log


@pytest.mark.parametrize("scale", ["standardized", "log"])
@pytest.mark.parametrize("sentinels", [[sys.float_info.max], [2.0**31 - 1], [-3.4e38, 9_999_999_999.0, 1e300]])
def test_sentinels_leave_the_ordinary_values_as_they_would_be_without(scale, sentinels):
    def fitted(values):
        return fit_table({"x": values}, {"x": features.Numeric(scale=scale)})

    ordinary = [float(x) for x in range(100)]
    marked = fitted(ordinary + sentinels * 3)
    np.testing.assert_array_equal(marked.apply({"x": ordinary})["x"], fitted(ordinary).apply({"x": ordinary})["x"])
    assert marked.apply({"x": sentinels})["x"].tolist() == [np.sign(sentinel) * 10 for sentinel in sentinels]


def test_a_long_tail_is_no_sentinel():
    values = 10.0 ** np.arange(15)
    transform = fit_table({"x": values}, {"x": features.Numeric()})
    np.testing.assert_allclose(transform.apply({"x": values})["x"], (values - values.mean()) / values.std(), rtol=1e-6)


def test_times_that_lost_their_zone_are_refused_where_the_session_was_not_in_utc(spark, tmp_path):
    hour = {"hour": features.Identity("at", part="hour", buckets=24)}
    with settings(spark, spark_sql_session_timeZone="Asia/Tokyo"):
        frame = spark.sql("SELECT TIMESTAMP'2024-01-01 12:00:00Z' AS at")
        features.fit(frame, hour).save(tmp_path / "tokyo")
        naive = frame.toPandas()
    transform = features.load(tmp_path / "tokyo")
    for source in (naive, {"at": "2024-01-01T21:00"}, frame.selectExpr("CAST(at AS TIMESTAMP_NTZ) AS at")):
        with pytest.raises(features.FeatureError, match=r"without a zone.*tz_localize\('Asia/Tokyo'\)"):
            transform.apply(source)
    for source in (naive.assign(at=naive["at"].dt.tz_localize("Asia/Tokyo")), {"at": "2024-01-01T21:00+09:00"}):
        assert transform.apply(source)["hour"].tolist() == [3 + 12]

    with settings(spark, spark_sql_session_timeZone="UTC"):
        in_utc = features.fit(frame, hour)
    assert in_utc.apply({"at": datetime.datetime(2024, 1, 1, 12)})["hour"].tolist() == [3 + 12]
    assert in_utc.digest == transform.digest


def test_logarithms_are_the_c_librarys_whatever_the_processor():
    numbers = np.arange(-50_000.0, 50_000).reshape(-1, 4)
    expected = [[math.copysign(math.log1p(abs(x)), x) for x in row] for row in numbers]
    np.testing.assert_array_equal(signed_log(numbers), expected)
