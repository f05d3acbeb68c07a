"""No number, however far from those of training, reaches a model far out."""

import numpy as np
import pyarrow as pa
import pytest
from fitting import fit_table
from support import TESTS

from tensorspan.bridge import features
from tensorspan.bridge.features import Hashed, Numeric, Vector
from tensorspan.jobs._assembly.inputs import Inputs

ROWS = 400
SCALES = ("standardized", "log", "raw")
RNG = np.random.default_rng(0)
ROUNDED = RNG.choice([0.3, 0.1 + 0.2], ROWS)
NORMAL = RNG.normal(5, 2, ROWS)
TRAINING = {
    "rounded": ROUNDED,
    "rounded32": RNG.choice([np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))], ROWS),
    "near_zero": ROUNDED - 0.3,
    "normal": NORMAL,
    "rare": np.arange(ROWS) == 0,
    "time": 1.7e9 + RNG.uniform(0, 50, ROWS),
    "vector": list(np.column_stack([ROUNDED, NORMAL])),
    "sparse": list(2 * np.eye(300)[np.arange(ROWS) % 300]),
    "tags": [["a", "b"]] * ROWS,
    "shares": [[0.5, 4.0]] * ROWS,
}
NUMBERS = ("rounded", "rounded32", "near_zero", "normal", "rare", "time")
FEATURES = {
    **{f"{column} {scale}": Numeric(column, scale=scale) for column in NUMBERS for scale in SCALES},
    **{f"{column} {scale}": Vector(column, scale=scale) for column in ("vector", "sparse") for scale in SCALES},
    "bag": Hashed("tags", buckets=9, weights="shares"),
    "counts": Hashed("tags", buckets=1, weights="shares", indicator=True),
}


@pytest.fixture(scope="module")
def transform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("far")
    fit_table(TRAINING, FEATURES).save(folder)
    return features.load(folder)


def row_of(value):
    lists = {"vector": [value, value], "sparse": [value] + [0] * 299, "tags": ["a", "b"], "shares": [value, value]}
    return dict.fromkeys(NUMBERS, value) | lists


def model_batch(transform, source):
    inputs = Inputs(transform)
    return inputs.batch(inputs.pack(transform.apply(source)))


@pytest.mark.parametrize("scale", ["standardized", "log"])
def test_values_that_differ_only_by_rounding_are_a_constant(transform, scale):
    found = transform.apply(row_of(0.31))
    for number in (found[f"rounded {scale}"][0], found[f"rounded32 {scale}"][0], found[f"vector {scale}"][0, 0]):
        assert abs(number) < 1e-6
    assert found[f"near_zero {scale}"].tolist() == [10]


def test_ordinary_values_rare_ones_and_a_narrow_range_follow_the_formula(transform):
    found = transform.apply(pa.table(TRAINING))
    for column in ("normal", "rare", "time"):
        values = TRAINING[column].astype(float)
        expected = (values - values.mean()) / values.std()
        np.testing.assert_allclose(found[f"{column} standardized"], expected, rtol=1e-5, atol=1e-5)
    assert found["rare standardized"].max() > 19
    beyond = transform.apply(row_of(NORMAL.mean() + 9 * NORMAL.std()))
    assert beyond["normal standardized"][0] == pytest.approx(9)


def test_a_model_gets_the_training_rows_as_they_are(transform):
    packed = Inputs(transform).pack(transform.apply(pa.table(TRAINING)))
    batch = model_batch(transform, pa.table(TRAINING))
    floats = [key for key, array in packed.items() if array.dtype == np.float32]
    assert len(floats) == 5
    for key in floats:
        np.testing.assert_array_equal(batch[key], packed[key])


@pytest.mark.parametrize("value", [1e6, -1e6, 5e8, 1e30, -1e30])
def test_no_input_reaches_a_model_far_beyond_what_training_gave_it(transform, value):
    trained = model_batch(transform, pa.table(TRAINING))
    for key, array in model_batch(transform, row_of(value)).items():
        if array.dtype == np.float32:
            largest = np.abs(trained[key]).max(axis=0 if key == "numbers" else None)
            assert (np.abs(array) <= np.maximum(3 * largest, 10)).all(), key
    assert transform.apply(row_of(value))["normal raw"][0] == np.float32(value)


def test_weights_that_were_all_positive_cannot_cancel_in_a_mean(transform):
    batch = model_batch(transform, row_of(1.0) | {"shares": [1, -0.999999]})
    assert batch[f"weights{list(Inputs(transform).bags).index('bag')}"].tolist() == [[1, 0]]


def test_a_transform_of_format_1_holds_far_numbers_too():
    transform = features.load(TESTS / "fixtures" / "run-1" / "features")
    assert transform.apply({"city": "oslo", "price": -1e8, "tags": ""})["price"].tolist() == [-10]
