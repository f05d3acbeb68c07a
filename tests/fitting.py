"""Fit features on an Arrow table with the steps that Spark's tasks run, for tests that aren't about Spark."""

import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn
from tensorspan.bridge._exchange.pipeline import LocalShufflePipeline
from tensorspan.bridge.features._fit import check_references, fit_chunks


class TableChunks:
    """A table in three chunks, so that counts must be merged."""

    buckets = 4

    def __init__(self, table):
        self.table = table

    def fields(self, columns):
        return {name: self.table.field(name) for name in columns}

    def pipeline(self, columns, step):
        batches = self.table.to_batches(len(self.table) // 3 + 1)
        chunks = [{name: DictionaryColumn(batch[name]) for name in columns} for batch in batches]
        return LocalShufflePipeline([output for chunk in chunks for output in step(chunk)])


def fit_table(columns, features):
    check_references(features)
    return fit_chunks(None, TableChunks(pa.table(columns)), features)
