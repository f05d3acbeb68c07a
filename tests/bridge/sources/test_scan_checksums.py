"""A scan checks Hadoop's `.crc` files, and takes INT96 only from writers whose times pyarrow reads right."""

import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from scanning import check, check_refused_by_spark

from tensorspan import bridge
from tensorspan.bridge._base.errors import Declined
from tensorspan.bridge._sources.parquet.checksums import verify_checksums
from tensorspan.bridge._sources.parquet.stores import Stores


@pytest.mark.parametrize(("size", "chunk"), [(1, 512), (512, 512), (1025, 512), (700_001, 512), (5000, 100)])
def test_any_changed_byte_in_a_range_is_found_and_none_outside_it(tmp_path, size, chunk):
    rng = np.random.default_rng(size)
    data = rng.bytes(size)
    crcs = b"".join(struct.pack(">I", zlib.crc32(data[start : start + chunk])) for start in range(0, size, chunk))
    (tmp_path / ".a b.crc").write_bytes(b"crc\0" + struct.pack(">i", chunk) + crcs)
    uri = (tmp_path / "a b").as_uri()
    stores = Stores([uri], lambda prefix: {}, None)
    assert verify_checksums(stores, uri, pa.BufferReader(data), [(0, size)])
    for place in {0, size - 1, *rng.integers(size, size=10).tolist()}:
        damaged = pa.BufferReader(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        for ranges in ([(0, size)], [(place, place + 1)], [(size // 2, size), (0, size // 2)]):
            with pytest.raises(Declined, match="doesn't match"):
                verify_checksums(stores, uri, damaged, ranges)
        assert verify_checksums(stores, uri, damaged, [(0, place - place % chunk)])


@pytest.mark.parametrize("part", ["footer", "page without a checksum of its own"])
def test_one_changed_byte_is_an_error_as_in_spark(spark, tmp_path, part):
    options = {"compression": "none", "parquet.page.write-checksum.enabled": "false"}
    spark.range(0, 1000, 1, 1).toDF("amount").write.options(**options).parquet(str(tmp_path / "f"))
    (file,) = (tmp_path / "f").glob("*.parquet")
    frame = spark.read.parquet(str(tmp_path / "f"))
    assert len(check(frame)) == 1000
    old, new = (b"amount", b"amounu") if part == "footer" else (struct.pack("<q", 500), struct.pack("<q", 501))
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    check_refused_by_spark(frame, "Checksum")


def test_int96_with_a_negative_time_of_day_as_flink_writes_it_through_parquet_java(spark, tmp_path):
    parquet = spark._jvm.org.apache.parquet
    schema = parquet.schema.MessageTypeParser.parseMessageType("message m { required int96 t; }")
    path = spark._jvm.org.apache.hadoop.fs.Path(str(tmp_path / "f"))
    writer = parquet.hadoop.example.ExampleParquetWriter.builder(path).withType(schema).build()
    an_hour_before_1970 = parquet.example.data.simple.NanoTime(2_440_588, -3600 * 10**9)
    writer.write(parquet.example.data.simple.SimpleGroup(schema).append("t", an_hour_before_1970))
    writer.close()
    frame = spark.read.parquet(str(tmp_path / "f"))
    check(frame, "bulk", "neither Spark nor Impala")
    assert bridge.to_numpy(frame)["t"][0] == np.datetime64("1969-12-31T23:00")
