import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql.functions import expr

from tensorspan.bridge._arrow.ragged import Ragged, Stacked, offsets_of
from tensorspan.bridge._exchange import packed, spark_pipeline
from tensorspan.bridge._exchange.packed import PackedRows, records
from tensorspan.bridge._exchange.partitioning import round_robin_sql
from tensorspan.bridge._exchange.pipeline import LocalShufflePipeline, Report
from tensorspan.bridge._exchange.row_format import RowFormat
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
        pipeline = spark_pipeline.pipeline_from_items(request.getfixturevalue("spark"), range(5), first, size=1)
    reports = pipeline.shuffled(NUMBER, sums).collect_reports()
    numbers = np.r_[:12_000, 18_000:30_000]
    assert sorted(reports["sum"]) == list(enumerate(np.bincount(bucket_of(numbers), numbers)))[5:]
    assert sorted(reports["rows"]) == [(0, 6000), (1, 6000), (2, 0), (3, 6000), (4, 6000)]


@pytest.mark.parametrize("partitions", [1, 2, 7])
def test_buckets_go_to_sparks_partitions_in_turn(spark, partitions):
    shuffled = spark.range(-1, 30).repartition(partitions, expr(round_robin_sql("int(id)", partitions)))
    placed = dict(shuffled.selectExpr("id", "spark_partition_id()").collect())
    assert placed == {bucket: bucket % partitions for bucket in range(-1, 30)}


def test_ids_are_packed_in_the_narrowest_types_and_come_back_whole():
    ids = np.array([[65_536, 255, 256, 0], [3, 4, 65_535, 9]], np.int32)
    lists = Ragged(np.array([7, 8, 9], np.int32), (np.array([0, 1, 3]),))
    columns = [lists, Ragged(ids), Ragged(np.array([0.1, 0.2]))]
    row_format = RowFormat(columns, {1: [65_537, 256, 65_536, 10]})
    rows = np.zeros(2, row_format.fields)
    payloads = row_format.pack([lists, Stacked(tuple(ids.T)), columns[2]], rows)
    assert rows.itemsize == 4 + 1 + 2 + 1 + 8
    np.testing.assert_equal(row_format.unpack(rows, payloads), columns)
