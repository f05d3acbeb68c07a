import concurrent.futures
import itertools
import multiprocessing
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from reference import assert_same
from support import TESTS

from tensorspan import bridge
from tensorspan.bridge import Tensor
from tensorspan.bridge._datasets import reader as _reader
from tensorspan.bridge._datasets import write as _write
from tensorspan.bridge._datasets.shuffle import permuted, rows_at

ROWS = 1003


def write(path, rows=ROWS, per_file=100, **options):
    table = pa.table(
        {"id": np.arange(rows), "l": [[i] * (i % 3) for i in range(rows)], "s": [str(i) for i in range(rows)]}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_write, "FILE_BYTES", 1)
        source = pa.Table.from_batches(table.to_batches(per_file))
        return bridge.materialize(
            source, path, {"id": Tensor(), "l": Tensor(pad=-1), "s": Tensor(dtype="str")}, **options
        )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write(tmp_path_factory.mktemp("dataset"))


def order(dataset, size=64, **options):
    return np.concatenate([batch["id"] for batch in dataset.batches(size, **options)])


def test_indexing(dataset):
    assert len(dataset) == ROWS and len(dataset.files) == 11
    assert dataset.schema["l"] == (np.int64, (ROWS, 2))
    assert dataset[[1002, 5, -1003, 5]]["l"].tolist() == [[-1, -1], [5, 5], [-1, -1], [5, 5]]
    assert dataset[998::2]["s"].tolist() == ["998", "1000", "1002"]
    assert dataset[np.arange(ROWS) % 500 == 1]["id"].tolist() == [1, 501, 1001]
    assert dataset[-3]["l"].tolist() == [1000, -1] and dataset[7]["id"].shape == ()
    assert dataset[[]]["l"].shape == (0, 2)
    for outside in (ROWS, [-ROWS - 1], np.uint64([2**64 - 1])):
        with pytest.raises(IndexError, match="there is no row"):
            dataset[outside]
    with pytest.raises(TypeError, match="one key"):
        dataset["id"]


def test_only_a_few_files_need_be_mapped(tmp_path, monkeypatch):
    expected = write(tmp_path)[:]
    monkeypatch.setattr(_reader, "MAX_MAPPED_FILES", 3)
    rows = np.random.default_rng(0).permutation(ROWS)
    assert_same(bridge.open(tmp_path)[rows], {name: array[rows] for name, array in expected.items()})


def test_the_order_is_pinned(dataset):
    assert order(dataset, seed=0)[:8].tolist() == [960, 477, 963, 884, 79, 107, 696, 298]
    assert order(dataset, seed=0, epoch=1)[:8].tolist() == [521, 67, 441, 870, 137, 656, 921, 951]
    assert order(dataset, seed=7, block_size=50)[:8].tolist() == [929, 946, 955, 913, 656, 386, 904, 911]
    assert permuted(np.arange(3), 10**12, 0, 0).tolist() == [510424486171, 268980786946, 74912272721]


@pytest.mark.parametrize("options", [{}, {"block_size": 50}, {"block_size": 7, "blocks": 3}])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(dataset, tmp_path, options):
    orders = [order(dataset, seed=seed, epoch=epoch, **options) for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    assert all(sorted(rows) == list(range(ROWS)) for rows in orders)
    assert all((a == b).mean() < 0.05 for a, b in itertools.combinations(orders, 2))
    np.testing.assert_array_equal(order(write(tmp_path, per_file=333), 10, seed=0, **options), orders[0])
    np.testing.assert_array_equal(order(dataset, **options), np.arange(ROWS))


def test_every_size_is_permuted():
    for size, block_size in itertools.product([1, 2, 3, 63, 64, 65, 257, 4097], [None, 1, 5]):
        assert sorted(rows_at(np.arange(size), size, 3, 0, block_size, 64 if size > 1000 else 4)) == list(range(size))


def test_the_shuffle_is_even_and_forgets_neighbours():
    from scipy.stats import chisquare

    firsts = [tuple(permuted(np.arange(2), 9, seed, 0)) for seed in range(1500)]
    assert chisquare([firsts.count(pair) for pair in itertools.permutations(range(9), 2)]).pvalue > 0.001
    rows = permuted(np.arange(100_000), 100_000, 0, 0)
    assert (
        abs(np.corrcoef(rows, np.arange(100_000))[0, 1]) < 0.01 and abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.01
    )


def test_the_shuffle_needs_no_memory_for_rows_that_it_is_not_asked_about():
    tracemalloc.start()
    for block_size in (None, 1 << 20):
        rows_at(np.arange(10**11, 10**11 + 4096), 10**12, 0, 0, block_size, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def joined(dataset, world, **options):
    ranks = [dataset.batches(40, seed=1, shard=(rank, world), **options) for rank in range(world)]
    return [
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*ranks, strict=True)
    ]


@pytest.mark.parametrize("options", [{}, {"block_size": 30}])
def test_stop_on_two_ranks_and_resume_on_four(dataset, options):
    resumed = joined(dataset, 2, **options)[:9] + joined(dataset, 4, start=9, **options)
    for actual, expected in zip(resumed, joined(dataset, 1, last="pad", **options), strict=True):
        assert_same(actual, expected)


def test_ranks_take_equal_steps_with_fewer_files_and_rows_than_ranks(tmp_path):
    small = write(tmp_path, rows=43)
    batches = joined(small, 8)
    assert [batch["_valid"].sum() for batch in batches] == [40, 3]
    assert sorted(np.concatenate([batch["id"][batch["_valid"]] for batch in batches])) == list(range(43))
    assert len(joined(small, 8, last="drop")) == 1


def test_start_does_not_read_what_it_skips(tmp_path):
    (tmp_path / next(iter(write(tmp_path).files))).unlink()
    assert order(bridge.open(tmp_path), 100, start=1)[0] == 100


@pytest.mark.parametrize(
    "options", [{"shard": (2, 2)}, {"shard": (0, 3)}, {"start": -1}, {"last": "fill"}, {"block_size": 0}]
)
def test_wrong_options_are_refused_at_the_call(dataset, options):
    with pytest.raises(ValueError):
        dataset.batches(64, **options)


def test_a_dataset_can_be_sent_to_another_process(dataset):
    assert len(pickle.dumps(dataset)) < 10_000
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(bridge.Dataset.__getitem__, dataset, [4, 900]).result(), dataset[[4, 900]])


@pytest.mark.slow
@pytest.mark.extended
def test_as_a_source_for_pytorch(dataset):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(dataset, 100, shuffle=True, num_workers=1, multiprocessing_context="spawn")
    batches = list(loader)
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(ROWS))
    assert batches[0]["l"].shape == (100, 2) and batches[0]["s"] == [str(i) for i in batches[0]["id"].tolist()]


@pytest.mark.slow
@pytest.mark.extended
def test_as_a_source_for_grain(dataset):
    grain = pytest.importorskip("grain")
    batches = list(grain.MapDataset.source(dataset).shuffle(seed=0).batch(100).to_iter_dataset())
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(ROWS))


def test_a_dataset_of_format_1_opens():
    stored = bridge.open(TESTS / "fixtures" / "dataset-1")
    assert {name: array.tolist() for name, array in stored[:].items()} == {
        "image": [[[0, 1], [2, 3]], [[4, 5], [6, 7]]],
        "history": [[1, 2], [-1, -1]],
        "history_lengths": [2, 0],
        "history_mask": [True, False],
        "tags": [0.5],
        "tags_offsets": [0, 0, 1],
        "name": ["é", ""],
        "x": [[1.0, 3.0], [2.0, 4.0]],
        "day": np.array(["2024-02-29", "NaT"], "datetime64[D]").tolist(),
    }
