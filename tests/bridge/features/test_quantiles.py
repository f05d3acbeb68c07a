"""Buckets and pieces, also where one value fills most of a column."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorspan.bridge import features
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge.features._kinds.base import Sample
from tensorspan.bridge.features._kinds.quantiles import quantile_cuts


@pytest.mark.parametrize("common", [[0], [750], [1501], [0, 400, 1501]])
def test_common_values_take_a_bucket_each_and_the_others_share_the_rest(spark, common):
    rare = np.setdiff1d(np.arange(1, 1501), common)
    column = {"x": np.concatenate([rare, np.repeat(common, 8000)])}
    transform = features.fit(dataframe_from_arrow(spark, pa.table(column)), {"x": features.Bucketized(quantiles=16)})
    assert transform.sizes["x"] == 3 + 16 == 3 + len(set(transform.apply(column)["x"]))
    assert len(set(transform.apply({"x": common})["x"])) == len(common)
    assert np.bincount(transform.apply({"x": rare})["x"]).max() <= len(rare) / (16 - len(common)) * 1.01 + 1


@given(st.lists(st.sampled_from([1, 1, 2, 7, 1000, 1e9]), max_size=60), st.integers(1, 20))
def test_there_are_as_many_parts_as_the_values_allow(weights, parts):
    cuts = quantile_cuts(Sample(np.arange(len(weights), dtype=float), np.array(weights, float)), parts)
    assert len(cuts) == max(min(parts, len(weights)) - 1, 0) and (np.diff(cuts, prepend=0) > 0).all()


def test_a_position_is_linear_between_quantiles(spark, tmp_path):
    frame = dataframe_from_arrow(spark, pa.table({"x": [*(np.arange(100.0) ** 2), 1.7e308, None], "same": [4] * 102}))
    features.fit(frame, {"x": features.Piecewise(pieces=4), "same": features.Piecewise()}).save(tmp_path / "saved")
    numbers = np.array([-5, 0, 100, 625, 3000, 9801, 1e300, np.inf, -np.inf])
    found = features.load(tmp_path / "saved").apply({"x": [*numbers, None, np.nan], "same": [4] * 10 + [None]})
    expected = np.interp(numbers, [0, 25**2, 50**2, 75**2, 99**2], [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(found["x"], [*expected, -1, -1], rtol=1e-6)
    assert found["same"].tolist() == [0] * 10 + [-1]
