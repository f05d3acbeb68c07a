import numpy as np
import pyarrow as pa
import pytest

from tensorspan.bridge._arrow.ragged import Ragged, offsets_of
from tensorspan.bridge._exchange import packed, start, through_files, through_spark
from tensorspan.bridge._exchange.packed import PackedRows, records
from tensorspan.bridge._exchange.rows import pack_rows, unpack_rows

NUMBER = np.dtype([("number", "i8")])


def test_pairs_that_are_mixed_alike_stay_apart():
    keys = np.array([int(packed.ODD), 0] * 3, np.uint64)
    others = np.array([0, 1] * 3)
    assert len(set(packed.pair_keys(keys, others))) == 1
    order, starts = packed.group_pairs(keys, others)
    assert starts.tolist() == [0, 3] and keys[order].tolist() == [0] * 3 + [int(packed.ODD)] * 3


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


@pytest.mark.parametrize("engine", ["driver", "files", "spark"])
def test_every_row_arrives_once_with_its_bytes_and_its_whole_bucket(spark, monkeypatch, engine):
    monkeypatch.setattr(start, "is_this_machine", lambda _: engine == "files")
    for module in (through_files, through_spark):
        monkeypatch.setattr(module, "RUN_BYTES", 50_000)

    def tail_of(number):
        return b"%d" % number * (30_000 if number == 77 else number % 9)

    def bucket_of(numbers):
        return np.where(numbers % 3, numbers % 40 + 5, 20)  # one is far larger than a run

    def first(item):
        numbers = np.arange(item * 6000, item * 6000 + (6000 if item != 2 else 0))
        tails = pa.array(map(tail_of, numbers.tolist()), pa.large_binary())
        yield PackedRows(records(NUMBER, len(numbers), number=numbers), bucket_of(numbers).astype(np.int32), tails)

    def sizes(parts):
        for bucket, part in packed.each_bucket(parts):
            assert part.tails.to_pylist() == [tail_of(number) for number in part.rows["number"].tolist()]
            yield PackedRows(records(NUMBER, 1, number=part.rows["number"].sum()), np.array([bucket], np.int32))

    flow = start.pipeline_from_items(None if engine == "driver" else spark, range(5), first, NUMBER)
    found = packed.concat_packed(list(flow.shuffled(sizes, NUMBER).collect())).by_bucket()
    numbers = np.r_[:12_000, 18_000:30_000]
    assert found.rows["number"].tolist() == np.bincount(bucket_of(numbers), numbers)[5:].tolist()
