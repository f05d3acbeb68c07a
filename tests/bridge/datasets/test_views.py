import collections
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from reference import assert_same

from tensorspan import bridge
from tensorspan.bridge import DatasetError, Tensor
from tensorspan.bridge._datasets.views import mixture, view

ROWS = 203


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Return a function that stores columns."""
    return lambda spec=None, **columns: bridge.materialize(pa.table(columns), tmp_path_factory.mktemp("rows"), spec)


@pytest.fixture(scope="module")
def numbers(stored):
    return stored(id=np.arange(ROWS), group=np.arange(ROWS) // 50)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(view, "MAX_SCAN_ROWS", 25)


def ids(dataset, size=16, **options):
    return np.concatenate([batch["id"] for batch in dataset.batches(size, **options)])


def noisy(batch, rng):
    """Its results depend on the generator, and on the other rows of the call."""
    return batch | {"noise": rng.random(batch["id"].shape) + batch["id"].sum()}


def is_odd(batch):
    return batch["id"].reshape(len(batch["id"]), -1)[:, 0] % 2 == 1


VIEWS = {
    "filter": lambda rows: rows.filter(is_odd),
    "select": lambda rows: rows.select([5, 5, -1, *range(100, 0, -3)]),
    "windows": lambda rows: rows.windows(4, by="group", stride=3),
    "map": lambda rows: rows.map(noisy),
    "mix": lambda rows: bridge.mix([rows.filter(is_odd), rows], [1, 3], rows=150),
    "maps": lambda rows: rows.map(noisy, lanes=2).filter(is_odd).windows(2).map(noisy),
    "mixed maps": lambda rows: bridge.mix([rows.map(noisy), rows.select(range(9)).map(noisy)], [1, 1]).windows(3),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("world", [2, 3, 16])
@pytest.mark.parametrize("blocks", [{}, {"block_size": 5}])
def test_a_view_keeps_every_promise_of_batches(numbers, name, world, blocks):
    rows = pickle.loads(pickle.dumps(VIEWS[name](numbers)))
    options = {"seed": 3, "epoch": 1, "last": "pad", **blocks}
    whole = list(rows.batches(48, **options))
    assert all(batch["_valid"].all() for batch in whole[:-1])
    assert sum(batch["_valid"].sum() for batch in whole) == len(rows)
    for start in (0, 1):
        ranks = [rows.batches(48, shard=(rank, world), start=start, **options) for rank in range(world)]
        for expected, *parts in zip(whole[start:], *ranks, strict=True):
            assert_same({key: np.concatenate([part[key] for part in parts]) for key in expected}, expected)
    assert {key: (array.dtype, array.shape) for key, array in rows[:].items()} == rows.schema
    assert rows.digest == VIEWS[name](numbers).digest != numbers.digest and rows.files
    assert "key" in rows._repr_html_()


def test_filter_sees_each_row_once_and_only_the_keys_that_it_names(numbers):
    seen = []

    def function(batch):
        assert list(batch) == ["id"]
        seen.extend(batch["id"].tolist())
        return batch["id"] % 3 == 0

    kept = numbers.filter(function, keys="id")
    assert sorted(ids(kept, seed=0)) == ids(kept).tolist() == list(range(0, ROWS, 3)) and seen == list(range(ROWS))
    assert not len(none := numbers.filter(lambda batch: batch["id"] < 0)) and not list(none.map(noisy).batches(4))


def test_select_and_mix_keep_ragged_keys_and_widen_padded_ones(stored):
    spec = {"flat": Tensor("l", ragged=True), "l": Tensor(pad=-1)}
    short, long = stored(spec, l=[[1], []]), stored(spec, l=[[7, 8, 9]])
    batch = next(bridge.mix([short.select([0]), long]).batches(3, last="pad"))
    assert sorted(batch["l"].tolist()) == [[0, 0, 0], [1, -1, -1], [7, 8, 9]]
    assert sorted(np.diff(batch["flat_offsets"])) == [0, 1, 3]
    lengths = short.map(lambda batch, rng: {"n": np.diff(batch["flat_offsets"])})
    assert next(lengths.batches(8))["n"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="'flat' is ragged"):
        short.windows(1)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 6), st.integers(1, 7))
def test_windows_are_numpys_within_each_group(stored, sizes, length, stride):
    sizes = [*sizes, length]
    values = np.arange(2 * sum(sizes)).reshape(-1, 2)
    names = np.repeat([f"sensor {9 - number}" for number in range(len(sizes))], sizes)
    groups = [group for group in np.split(values, np.cumsum(sizes)[:-1]) if len(group) >= length]
    expected = np.concatenate([sliding_window_view(group, length, axis=0)[::stride] for group in groups])
    for name in (Tensor(), Tensor(dtype="str")):
        rows = stored({"x": Tensor(), "name": name}, x=values.tolist(), name=names)
        np.testing.assert_array_equal(rows.windows(length, by="name", stride=stride)[:]["x"], expected.swapaxes(1, 2))


def test_groups_follow_several_keys_nan_and_nulls(stored):
    spec = {"a": Tensor(), "b": Tensor(mask=True), "id": Tensor()}
    rows = stored(spec, a=[np.nan] * 4 + [1.0] * 2, b=[0, 0, None, None, None, None], id=range(6))
    assert rows.windows(2, by=["a", "b"])[:]["id"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_group_that_comes_twice_is_an_error(stored):
    with pytest.raises(ValueError, match=r"one 'group' start at row 30, and again at row 90.*\n.*orderBy"):
        stored(group=np.repeat([1, 2, 3, 2], 30)).windows(2, by="group")


def test_an_order_survives_materialize(routed, tmp_path):
    frame = routed.range(0, 6000, 1, 5).selectExpr("id % 7 AS sensor", "hash(id) AS time").orderBy("sensor", "time")
    expected = [row.time for row in frame.collect()]
    for name, rows in (("all", frame), ("first", frame.limit(4000))):
        dataset = bridge.materialize(rows, tmp_path / name, ["time"])
        assert dataset[:]["time"].tolist() == expected[: rows.count()]


def test_maps_random_numbers_follow_the_seed_the_epoch_and_the_rows(numbers):
    def draw(key):
        return lambda batch, rng: batch | {key: rng.random(len(batch["id"]))}

    rows = numbers.map(draw("a")).map(draw("b"))

    def drawn(key="a", **options):
        return np.concatenate([batch[key] for batch in rows.batches(32, **options)])

    assert (drawn(seed=1) == drawn(seed=1, prefetch=0)).all()
    draws = [drawn(), drawn("b"), drawn(epoch=1), drawn(seed=1), drawn(seed=2)]
    assert len(np.unique(draws)) == 5 * ROWS


def test_map_may_change_its_batch_in_place_and_its_digest_follows_its_results(numbers):
    def add(amount):
        def function(batch, rng):
            batch["id"] += amount
            return batch

        return numbers.map(function)

    assert ids(add(5)).tolist() == list(range(5, ROWS + 5)) and ids(numbers).tolist() == list(range(ROWS))
    assert add(5).digest == add(5).digest != add(6).digest


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda rows: rows.filter(lambda batch: batch["id"] % 2), ValueError, "one boolean for each row"),
        (lambda rows: rows.filter(is_odd, keys=["idd"]), KeyError, "Did you mean 'id'"),
        (lambda rows: rows.select([ROWS]), IndexError, "no row 203"),
        (lambda rows: rows.windows(0), ValueError, "length must be"),
        (lambda rows: rows.windows(51, by="group"), ValueError, "longest run of one 'group' has 50"),
        (lambda rows: rows.map(lambda batch, rng: batch["id"]), ValueError, "Return a dict"),
        (lambda rows: rows.map(lambda batch, rng: {"id": batch["id"][:1]})[:], ValueError, "use filter"),
        (lambda rows: rows.map(lambda batch, rng: {"eye": np.eye(len(batch["id"]))})[:], ValueError, "first row as"),
        (lambda rows: rows.map(noisy, lanes=3), ValueError, "power of two"),
        (lambda rows: bridge.mix(rows), TypeError, "list of datasets"),
        (lambda rows: bridge.mix([rows, rows], [1]), ValueError, "each of the 2 datasets"),
        (lambda rows: bridge.mix([rows, rows], [1, -1]), ValueError, "negative"),
        (lambda rows: bridge.mix([rows, rows], [1, 1e-9]), ValueError, "none of an epoch's 406 rows"),
        (lambda rows: bridge.mix([rows, rows.select([])], [1, 1]), ValueError, "no rows to mix"),
        (lambda rows: bridge.mix([rows, rows.map(noisy)]), DatasetError, "'noise' is missing"),
    ],
)
def test_misuse_is_named(numbers, make, error, message):
    with pytest.raises(error, match=message):
        make(numbers)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 4)), min_size=1, max_size=3), st.integers(12, 300))
def test_a_mix_has_exact_shares_and_draws_each_datasets_rows_equally_often(numbers, parts, rows):
    datasets = [numbers.select(range(60 * index, 60 * index + size)) for index, (size, _) in enumerate(parts)]
    weights = [weight for _, weight in parts]
    counts = collections.Counter(ids(bridge.mix(datasets, weights, rows), seed=0).tolist())
    assert counts.total() == rows
    for dataset, weight in zip(datasets, weights, strict=True):
        own = [counts[id] for id in dataset[:]["id"]]
        assert abs(sum(own) - rows * weight / sum(weights)) < 1 and max(own) - min(own) <= 1


def test_a_mix_draws_anew_and_fairly_in_each_epoch_unless_rows_are_selected(numbers, stored):
    other = stored(id=[1000, 1001], group=[9, 9])
    mixed = bridge.mix([numbers, other], [9, 1], rows=150)
    counts = np.bincount(np.concatenate([ids(mixed, 150, seed=0, epoch=epoch) for epoch in range(300)]))[:ROWS]
    assert np.abs(counts / 300 - 135 / ROWS).max() < 0.12
    for redrawn in (mixed.filter(is_odd), mixed.map(noisy).filter(is_odd)):
        assert is_odd({"id": ids(redrawn, seed=5, epoch=2)}).all() and (ids(redrawn) > 999).sum() == 15
    for source in (mixed, mixed.map(noisy)):
        assert sorted(ids(source.select(range(70)), seed=1, epoch=7)) == sorted(source[:70]["id"])


def test_a_mix_in_blocks_reads_each_dataset_in_a_few_places_at_a_time(stored):
    rows = stored(id=np.arange(100_000))
    mixed = bridge.mix([rows.select(range(90_000)), rows.select(range(90_000, 100_000))], [1, 1], rows=20_000)
    for batch in mixed.batches(400, seed=0, block_size=100):
        assert len(np.unique(batch["id"] // 1000)) <= 16 and (batch["id"] >= 90_000).sum() in range(196, 205)


def test_a_mixs_arithmetic_is_exact_for_billions_of_rows():
    numerator, denominator = 7 * 10**11 + 3, 9 * 10**11 + 7
    numbers = np.append(np.random.default_rng(0).integers(0, denominator, 1000), [0, denominator])
    expected = [number * numerator // denominator for number in numbers.tolist()]
    assert mixture._scaled(numbers, numerator, denominator).tolist() == expected
