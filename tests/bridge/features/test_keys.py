"""Keys are computed in NumPy, and must be those of the xxHash library and of Spark."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from tensorspan import bridge
from tensorspan.bridge._arrow.categories import value_keys
from tensorspan.bridge._arrow.lists import bytes_of
from tensorspan.bridge._base import hashing


@pytest.mark.parametrize("lengths", [range(140), [8], [0], [32, 64]])
def test_texts_of_any_length_hash_as_in_the_library(lengths):
    rng = np.random.default_rng(0)
    texts = [rng.bytes(length) for length in rng.choice(lengths, 2000)]
    hashes = hashing.hash_texts(*bytes_of(pa.array([b"cut off", *texts])[1:]))
    assert hashes.tolist() == [xxhash.xxh64_intdigest(text, 42) for text in texts]


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ("xxhash64(id) DIV shiftleft(1L, int(id % 62))", "xxhash64(string(v))"),
        ("id % 2 = 0", "xxhash64(string(v))"),
        ("double(id - 500)", "xxhash64(string(bigint(v)))"),
        ("(id + 0.5D) * pow(10, -id % 30)", "xxhash64(v)"),
        ("CAST(id + 0.25 AS DECIMAL(30, 4))", "xxhash64(double(v))"),
        ("date_from_unix_date(int(id * 4000 - 800000))", "xxhash64(string(v))"),
        ("timestamp_micros(xxhash64(id) DIV 1000)", "xxhash64(unix_micros(v))"),
        ("slice(array('a', NULL, string(id)), 1, int(id % 4))",
         "xxhash64(transform(v, x -> IF(x IS NULL, 0L, xxhash64(x))))"),
    ],
)  # fmt: skip
def test_keys_are_sparks(spark, value, key):
    frame = spark.range(1000).selectExpr(f"{value} AS v").selectExpr("v", f"{key} AS key")
    source = bridge._sources.opening.open_source(frame, None)
    values, keys = pa.Table.from_batches(source.read([(0,), (1,)])).combine_chunks().columns
    assert value_keys(values.chunk(0)).to_pylist() == keys.to_pylist()


def test_a_chain_of_values_hashes_as_in_spark(spark):
    ids = np.arange(50)
    chain = hashing.hash_word(b"negatives", hashing.hash_ints(ids, hashing.hash_longs(ids, hashing.seeds(50))))
    expected = spark.range(50).selectExpr("xxhash64(id, int(id), 'negatives')").collect()
    assert chain.view(np.int64).tolist() == [key for (key,) in expected]
