"""The route for any plan: its formats, its retries, and what it leaves behind."""

import contextlib
import decimal
import socket
import struct
import sys
import tempfile
import threading

import numpy as np
import psutil
import pytest
from scanning import check
from support import routes, wait_for

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tensor
from tensorspan.bridge._sources import partition_server


@pytest.fixture(autouse=True)
def only_bulk(spark):
    with routes(spark, "bulk"):
        yield


def kilobytes(spark, rows, partitions):
    return spark.range(0, rows, 1, partitions).selectExpr("id", "CAST(repeat(char(id % 100), 1000) AS BINARY) AS b")


def check_kilobytes(arrays, rows):
    np.testing.assert_array_equal(arrays["id"], np.arange(rows))
    assert (arrays["b"] == (np.arange(rows) % 100).astype(np.uint8)[:, None]).all()


def test_joins_aggregates_windows_and_csv(spark, tmp_path):
    (tmp_path / "f.csv").write_text("k,name\n0,zero\n1,\n2,two\n")
    names = spark.read.csv(str(tmp_path), header=True, inferSchema=True)
    numbers = spark.range(20).selectExpr("id", "id % 4 AS k")
    check(names, "bulk")
    check(numbers.join(names, "k", "left"), "bulk")
    check(numbers.groupBy("k").agg({"id": "avg"}).orderBy("k"), "bulk")
    check(numbers.selectExpr("id", "collect_list(id) OVER (PARTITION BY k ORDER BY id) AS seen"), "bulk")
    check(spark.sql("SHOW DATABASES"), "bulk")
    check(spark.sql("VALUES (1, array(NULL)), (2, NULL)"), "bulk")


def test_nulls_past_the_first_64_fields_and_items(spark):
    def cells(kind):
        return [f"IF((id + {n}) % 7 = 0, NULL, {kind}(id * {n} % 100))" for n in range(130)]

    lists = [f"array({', '.join(cells(kind))}) AS {kind}s" for kind in ("tinyint", "double", "string", "boolean")]
    columns = [f"{cell} AS c{n}" for n, cell in enumerate(cells("smallint"))]
    check(spark.range(0, 20, 1, 1).selectExpr(*lists, *columns), "bulk")


def test_decimals_of_every_length_keep_their_digits(spark):
    from tensorspan.bridge._sources.opening import open_source

    numbers = [
        sign * decimal.Decimal(2**bits - step) for bits in range(0, 90, 7) for sign in (1, -1) for step in (0, 1)
    ]
    frame = spark.createDataFrame(
        [(n, [n, None], n % 10**18) for n in numbers], "a decimal(38), l array<decimal(38)>, s decimal(18)"
    )
    batches = open_source(frame, None).read([(0,), (1,), (2,)])
    rows = [row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)]
    assert rows == list(map(tuple, frame.collect()))


def test_limits_and_offsets_give_the_rows_of_collect(spark):
    numbers = spark.range(0, 100, 1, 7)
    for frame in (numbers.limit(40), numbers.offset(95), numbers.offset(10).limit(20), numbers.limit(500)):
        check(frame, "bulk")
    check(numbers.repartition(3).limit(50), "bulk")
    endless = numbers.union(spark.range(0, 10**14, 1, 2).where("xxhash64(id) = 1"))
    assert bridge.to_numpy(endless.limit(100))["id"].tolist() == list(range(100))


def test_a_partition_is_not_bound_by_max_result_size_or_by_memory(spark, monkeypatch):
    monkeypatch.setattr(partition_server, "MEMORY_BYTES", 20 << 20)
    check_kilobytes(bridge.to_numpy(kilobytes(spark, 80_000, 1)), 80_000)


@pytest.mark.slow
@pytest.mark.extended
def test_a_partition_is_not_bound_by_2_gib(spark):
    frame = spark.range(0, 2200, 1, 1).selectExpr("id", "CAST(repeat(char(id % 100), 1000000) AS BINARY) AS b")
    seen = []
    for batch in bridge.stream(frame, {"id": Tensor(), "b": Tensor(shape=(1_000_000,))}, batch_size=50):
        assert (batch["b"] == (batch["id"] % 100).astype(np.uint8)[:, None]).all()
        seen += batch["id"].tolist()
    assert seen == list(range(2200))


def test_no_room_for_a_waiting_partition_is_an_error_with_the_fix(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(partition_server, "MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ConversionError, match=r"(?s)can't wait in .*missing.*TMPDIR"):
        bridge.to_numpy(kilobytes(spark, 10, 1))


def test_only_the_attempt_that_succeeded_is_read(spark):
    def flaky(batches):
        import pyarrow as pa
        from pyspark import TaskContext

        attempt = TaskContext.get().attemptNumber()
        for batch in batches:
            yield pa.record_batch([*batch.columns, pa.repeat(attempt, batch.num_rows)], names=["id", "b", "attempt"])
        if attempt < 2:
            raise OSError("the executor was lost")

    arrays = bridge.to_numpy(kilobytes(spark, 20_000, 2).mapInArrow(flaky, "id long, b binary, attempt long"))
    check_kilobytes(arrays, 20_000)
    assert set(arrays["attempt"]) == {2}


def test_a_stream_that_waits_holds_no_core(spark):
    first = bridge.stream(kilobytes(spark, 80_000, 4), batch_size=1000)
    second = bridge.stream(kilobytes(spark, 80_000, 4), batch_size=1000)
    with contextlib.closing(first), contextlib.closing(second):
        np.testing.assert_array_equal(next(first)["id"], next(second)["id"])
        assert spark.range(0, 9, 1, 2).count() == 9


def test_a_client_without_the_secret_can_neither_read_nor_send_rows():
    def send(client_secret, attempt):
        with socket.create_connection(("127.0.0.1", server.port)) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(client_secret + struct.pack("!iqi3si", 0, attempt, 3, b"abc", 0))
            return connection.makefile("rb").read()

    with contextlib.closing(partition_server.PartitionServer()) as server:
        (listener,) = [c for c in psutil.Process().net_connections() if c.laddr.port == server.port]
        assert listener.laddr.ip == "127.0.0.1"
        assert not send(bytes(32), 1)
        assert server._received == {}
        assert send(server.client_secret, 2) == server.server_secret + b"\0"
        assert [message.to_pybytes() for message in server.take(0, 2)] == [b"abc"]
        # A speculative attempt that arrives after the accepted one was read is acknowledged and dropped.
        assert send(server.client_secret, 3) == server.server_secret + b"\0"
        assert server._received == {}


def test_no_row_goes_to_a_listener_without_the_secret(spark, monkeypatch):
    class Impostor(partition_server.PartitionServer):
        def _serve(self, connection):
            with connection, contextlib.suppress(ConnectionError):
                connection.recv(32)
                connection.sendall(bytes(32))
                received.append(connection.recv(100))

    received = []
    monkeypatch.setattr("tensorspan.bridge._sources.bulk.PartitionServer", Impostor)
    with pytest.raises(ConversionError, match="another program listens"):
        bridge.to_numpy(spark.range(5))
    assert not any(received)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_nothing_has_a_name_and_nothing_stays_after_an_error_or_an_early_stop(spark, monkeypatch, tmp_path):
    def open_files():
        from pathlib import Path

        return [link for link in Path("/proc/self/fd").iterdir() if str(link.resolve()).startswith(str(tmp_path))]

    def listeners():
        return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    monkeypatch.setattr(partition_server, "MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = listeners()
    batches = bridge.stream(kilobytes(spark, 80_000, 4), batch_size=10)
    next(batches)
    wait_for(open_files, "a partition in a file")
    assert list(tmp_path.iterdir()) == []  # so a kill leaves nothing either
    batches.close()
    with pytest.raises(Exception, match="broken row"):
        bridge.to_numpy(kilobytes(spark, 80_000, 4).where("IF(id = 39000, raise_error('broken row'), true)"))
    with pytest.raises(ConversionError, match="is null at row 30000"):
        bridge.to_numpy(kilobytes(spark, 80_000, 4).selectExpr("nullif(id, 30000) AS id", "b"))
    assert (open_files(), listeners()) == ([], before)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tensorspan")]
