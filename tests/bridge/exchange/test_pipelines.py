import numpy as np
import pyarrow as pa
import pytest

from tensorspan.bridge._arrow.ragged import Ragged, offsets_of
from tensorspan.bridge._exchange import packed, spark_pipeline
from tensorspan.bridge._exchange.packed import PackedRows, records
from tensorspan.bridge._exchange.pipeline import LocalShufflePipeline, Report
from tensorspan.bridge._exchange.rows import pack_rows, unpack_rows

NUMBER = np.dtype([("number", "i8")])


def test_pairs_that_are_mixed_alike_stay_apart():
    keys = np.array([int(packed.GOLDEN_RATIO), 0] * 3, np.uint64)
    others = np.array([0, 1] * 3)
    assert len(set(packed.pair_keys(keys, others))) == 1
    order, starts = packed.group_pairs(keys, others)
    assert starts.tolist() == [0, 3] and keys[order].tolist() == [0] * 3 + [int(packed.GOLDEN_RATIO)] * 3


@pytest.mark.parametrize("kept", [[0, 1], [2], [0, 2, 1, 3]])
def test_packed_rows_come_back_in_any_order(kept):
    offsets = offsets_of(np.array([2, 0, 3]))
    columns = [
        Ragged(np.arange(6, dtype=np.int32).reshape(3, 2)),
        Ragged(np.array([0.1, 0.2, 0.3])),
        Ragged(np.arange(5.0), (offsets,)),
        Ragged(np.arange(5, dtype=np.float32), (offsets,)),
    ]
    columns = [columns[index] for index in kept]
    order = np.array([2, 1, 2, 0])
    for found, column in zip(unpack_rows(pack_rows(columns).take(order), columns), columns, strict=True):
        np.testing.assert_equal(tuple(found), tuple(column.take(order)))


@pytest.mark.parametrize("engine", ["driver", "spark"])
def test_every_row_arrives_once_with_its_bytes_and_its_whole_bucket(request, monkeypatch, engine):
    monkeypatch.setattr(spark_pipeline, "PART_BYTES", 50_000)

    def payload_of(number):
        return b"%d" % number * (30_000 if number == 77 else number % 9)

    def bucket_of(numbers):
        return np.where(numbers % 3, numbers % 40 + 5, 20)  # Bucket 20 is far larger than a part.

    def first(item):
        numbers = np.arange(item * 6000, item * 6000 + (6000 if item != 2 else 0))
        payloads = pa.array(map(payload_of, numbers.tolist()), pa.large_binary())
        yield PackedRows(records(NUMBER, len(numbers), number=numbers), bucket_of(numbers).astype(np.int32), payloads)
        yield Report("rows", (item, len(numbers)))

    def sums(parts):
        for bucket, part in packed.split_by_bucket(parts):
            assert part.payloads.to_pylist() == [payload_of(number) for number in part.rows["number"].tolist()]
            yield Report("sum", (bucket, part.rows["number"].sum()))

    if engine == "driver":
        pipeline = LocalShufflePipeline(output for item in range(5) for output in first(item))
    else:
        pipeline = spark_pipeline.pipeline_from_items(request.getfixturevalue("spark"), range(5), first)
    reports = pipeline.shuffled(NUMBER, sums).collect_reports()
    numbers = np.r_[:12_000, 18_000:30_000]
    assert sorted(reports["sum"]) == list(enumerate(np.bincount(bucket_of(numbers), numbers)))[5:]
    assert sorted(reports["rows"]) == [(0, 6000), (1, 6000), (2, 0), (3, 6000), (4, 6000)]
