"""Calls of a transform that can't work are refused with their cause."""

import pytest
from support import TESTS

from tensorspan.bridge import features

TRANSFORM = features.load(TESTS / "fixtures" / "run-1" / "features")


def test_a_mistyped_feature_gets_a_suggestion():
    with pytest.raises(features.FeatureError, match="Did you mean 'city'"):
        TRANSFORM.vocabulary("cty")


def test_only_a_spark_dataframe_extends_a_transform():
    with pytest.raises(TypeError, match="by a Spark DataFrame, not by a dict"):
        TRANSFORM.extend({"city": ["oslo"]})
