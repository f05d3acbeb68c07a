"""The parts of a step that accelerators and CPUs do in different ways, here all on a CPU."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tensorspan import models
from tensorspan.models._nn.lazy_array import materialize
from tensorspan.models._step import exact_sum
from tensorspan.models._step.host_segments import pairs_by_owner, segments_by_key
from tensorspan.models._step.row_sharding import RowSharding
from tensorspan.models._step.row_wise import is_row_wise
from tensorspan.models._step.segments import find_segments, segment_ids, sum_pairwise, sum_segments
from tensorspan.models.internal import RULES, lazy_tables

RNG = np.random.default_rng(0)
LANES = np.arange(96) // 24
VALUES = np.float32(RNG.standard_normal((96, 3)) * 10.0 ** (np.arange(96)[:, None] % 5))
KEYS = {
    "zipf": np.minimum(RNG.zipf(1.3, 96), 30),
    "one id": np.full(96, 7),
    "distinct": RNG.permutation(96) % 31,
    "nothing": np.full(96, 30),
}


def in_pairs(rows):
    while len(rows) > 1:
        rows = [rows[i] + rows[i + 1] if i + 1 < len(rows) else rows[i] for i in range(0, len(rows), 2)]
    return rows[0]


@pytest.mark.parametrize("kind", KEYS)
def test_an_accelerator_sums_each_segment_pairwise(kind):
    keys = KEYS[kind].astype(np.uint32)
    segments = jax.tree.map(np.asarray, find_segments(keys, 30, 96, lanes=4))
    pairs = sorted({(key, lane) for key, lane in zip(keys, LANES, strict=True) if key < 30})
    assert segments.num_segments.tolist() == [len(pairs)] and segments.keys[: len(pairs)].tolist() == [
        key for key, _ in pairs
    ]
    assert len(set(segments.keys[len(pairs) :]) - set(range(30))) == 96 - len(pairs)
    expected = np.zeros((96, 3), np.float32)
    for segment, (key, lane) in enumerate(pairs):
        members = (keys == key) & (lane == LANES)
        np.testing.assert_array_equal(segment_ids(segments) == segment, members)
        expected[segment] = in_pairs(list(VALUES[members]))
    found = sum_pairwise(jnp.zeros((96, 3)), jnp.asarray(segments.ids), jnp.asarray(VALUES[segments.order]))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("stride", [1, 33, 2**26], ids=["one word of a bitmap", "many words", "sorted"])
def test_a_cpu_sums_each_lanes_items_in_order_and_then_the_lanes(kind, stride):
    keys, end = (KEYS[kind] * stride).astype(np.uint32), 30 * stride
    distinct = sorted(set(keys) - {end})
    expected = np.zeros((96, 3), np.float32)
    for row, key in enumerate(distinct):
        expected[row] = sum(sum(VALUES[(keys == key) & (lane == LANES)]) for lane in range(4))
    pairs = pairs_by_owner(keys, end, 10 * stride, lanes=4)
    touched = segments_by_key(pairs.keys, end, 96)
    assert touched.num_segments.tolist() == [len(distinct)] and touched.keys[: len(distinct)].tolist() == distinct
    assert len(set(touched.keys)) == 96 and (np.diff(pairs.keys.astype(int) // (10 * stride)) >= 0).all()
    np.testing.assert_array_equal(sum_segments(sum_segments(jnp.asarray(VALUES), pairs), touched), expected)


def test_an_accelerators_sum_has_logarithmic_depth():
    traced = jax.make_jaxpr(sum_pairwise)(jnp.zeros((9, 2)), jnp.zeros(106_496, "uint32"), jnp.ones((106_496, 2)))
    assert [equation.params["length"] for equation in traced.eqns if equation.primitive.name == "scan"] == [17]


def test_the_sum_of_squares_is_exact_however_it_is_shared():
    terms = np.float32(np.exp(np.random.default_rng(2).uniform(-80, 80, 300)))
    sums = exact_sum.digit_sums(terms)
    exact = sum(int(digits) * Fraction(16) ** place for place, digits in enumerate(sums)) / 2**150
    assert exact == sum(Fraction(float(term)) for term in terms)
    np.testing.assert_array_equal(exact_sum.digit_sums(terms[:100]) + exact_sum.digit_sums(terms[100:]), sums)
    assert exact_sum.to_float(sums) == pytest.approx(math.fsum(terms), rel=1e-6)
    assert exact_sum.to_float(exact_sum.digit_sums(np.float32([0, 3e-20, 1e-20]))) == pytest.approx(
        4e-20, rel=1e-6, abs=0
    )


@pytest.mark.parametrize("stride", [1, 2, 8, 64, 1000, 4096])
def test_rows_are_sharded_evenly_whatever_their_stride(stride):
    sharding = RowSharding(10_000_003, 8)
    assert np.bincount(sharding.owner(np.arange(2000, dtype=np.uint32) * stride), minlength=8).max() < 1.25 * 250
    keys = RowSharding(1003, 8).key(np.arange(1003, dtype=np.uint32))
    assert len(set(keys)) == 1003 and keys.max() < 1008


def test_optimizers_that_mix_rows_are_recognized():
    params = models.FM(models.FieldSpec(9, 2, 1), key=jax.random.key(0))
    adam = optax.adam(0.1)
    for name in RULES:
        assert is_row_wise(models.optimizer(name, 0.1), params, [0, 1]), name
    assert is_row_wise(models.grouped(optax.adamw(0.1), {"bias": optax.lamb(0.1)}), params, [0, 1])
    for mixing in (optax.chain(optax.clip_by_global_norm(1), adam), optax.lamb(0.1), optax.noisy_sgd(0.1, key=0)):
        assert not is_row_wise(mixing, params, [0, 1])


def test_a_lazy_table_has_the_vectors_of_one_that_is_drawn_at_once():
    def table():
        return models.Embedding(5000, 1030, key=jax.random.key(3), inputs=["ids"]).weight

    with lazy_tables():
        lazy = table()
    np.testing.assert_array_equal(materialize(lazy), table())
