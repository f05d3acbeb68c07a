"""Datasets on a real S3 server, reached through a relay that counts bytes and can cut connections."""

import concurrent.futures
import contextlib
import multiprocessing
import operator

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest

from tensorspan import bridge
from tensorspan.bridge import DatasetError
from tensorspan.bridge._datasets import write as _write

pytestmark = pytest.mark.slow

FILES, PER_FILE, WIDTH = 200, 100, 1000


@pytest.fixture(scope="module")
def size(s3_server):
    """Writes the dataset "large", and gives its bytes."""
    table = pa.table({"id": np.arange(FILES * PER_FILE), "b": [bytes(WIDTH)] * (FILES * PER_FILE)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_write, "FILE_BYTES", 1)
        dataset = bridge.materialize(pa.Table.from_batches(table.to_batches(PER_FILE)), s3_server.uri("large"))
    return sum(dataset.files.values())


def cached_bytes(folder):
    total = 0
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def test_executors_write_and_overwrite(session, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSPAN_CACHE", str(tmp_path))
    name = tmp_path.name
    assert bridge.materialize(session.range(0, 50, 1, 3), s3_server.uri(name))[:]["id"].tolist() == list(range(50))
    new = bridge.materialize(session.range(7), f"bucket/{name}", overwrite=True, filesystem=s3_server.filesystem())
    assert bridge.open(s3_server.uri(name))[:]["id"].tolist() == list(range(7))
    listed = s3_server.filesystem().get_file_info(pyarrow.fs.FileSelector(f"bucket/{name}", recursive=True))
    assert sum(entry.is_file for entry in listed) == len(new.files) + 1


@pytest.mark.extended
def test_ten_times_the_cache_downloads_each_file_about_once(s3_server, relay, size, tmp_path):
    dataset = bridge.open(s3_server.uri("large", relay.port), cache=tmp_path, cache_size=size // 10)
    for epoch in range(2):
        relay.downloaded, rows = 0, []
        for batch in dataset.batches(128, seed=0, epoch=epoch, block_size=170):
            rows += batch["id"].tolist()
            assert cached_bytes(tmp_path) <= size // 10
        assert sorted(rows) == list(range(FILES * PER_FILE)) != rows
        assert 0.85 * size < relay.downloaded < 1.1 * size


def test_processes_share_a_small_cache(s3_server, size, tmp_path):
    dataset = bridge.open(s3_server.uri("large"), cache=tmp_path, cache_size=size // 50)
    picks = [np.random.default_rng(seed).integers(2000, size=300) for seed in range(9)]
    with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        for rows, arrays in zip(picks, pool.map(operator.getitem, [dataset] * 9, picks), strict=True):
            np.testing.assert_array_equal(arrays["id"], rows)
    assert cached_bytes(tmp_path) <= size // 50


def test_broken_downloads_are_retried_and_a_damaged_copy_is_fetched_again(s3_server, relay, size, tmp_path):
    impatient = s3_server.filesystem(relay.port, retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1))
    dataset = bridge.open("bucket/large", filesystem=impatient, cache=tmp_path)
    relay.cuts = 2
    assert dataset[5]["id"] == 5 and relay.cuts == 0
    del dataset
    (copy,) = tmp_path.glob("*.arrow")
    copy.write_bytes(copy.read_bytes()[::-1])
    assert bridge.open(s3_server.uri("large"), cache=tmp_path)[5]["id"] == 5


def test_damage_in_the_store_is_named(s3_server, tmp_path):
    (name,) = bridge.materialize(pa.table({"id": [1]}), s3_server.uri("damaged")).files
    dataset, filesystem = bridge.open(s3_server.uri("damaged"), cache=tmp_path), s3_server.filesystem()
    assert dataset[0]["id"] == 1
    with filesystem.open_output_stream(f"bucket/damaged/{name}") as file:
        file.write(b"short")
    with pytest.raises(DatasetError, match=f"s3://bucket/damaged/{name} is damaged"):
        dataset.verify()
    filesystem.delete_file(f"bucket/damaged/{name}")
    with pytest.raises(DatasetError, match=f"{name}: it is missing"):
        dataset.verify()
    with pytest.raises(DatasetError, match="larger cache_size"):
        bridge.open(s3_server.uri("damaged"), cache=tmp_path, cache_size=10)[0]


def test_a_pattern_opens_days_on_the_store_as_one(s3_server, tmp_path):
    for day in range(3):
        bridge.materialize(pa.table({"day": [day] * 2}), s3_server.uri(f"days/day={day}/rows"))
    filesystem, root = pyarrow.fs.FileSystem.from_uri(s3_server.uri("days"))
    assert bridge.open(f"{root}/*/rows", filesystem=filesystem, cache=tmp_path)[::2]["day"].tolist() == [0, 1, 2]
    assert bridge.open(s3_server.uri("days/day=[12]/rows"), cache=tmp_path)[:]["day"].tolist() == [1, 1, 2, 2]
    assert len(bridge.open(s3_server.uri("days/day=?/rows"), cache=tmp_path)) == 6
