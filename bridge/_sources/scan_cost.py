"""Estimate whether the driver's few threads or all of Spark's cores would bring a table's rows sooner.

`scan` decodes every row on the driver. With `bulk` the executors do, but the rows that pass the filters all go through
the driver's JVM. So `bulk` wins on a large cluster if the filters drop most rows, or if the files are many and small.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .parquet.files import Reader
from .parquet.plan import Split
from .parquet.stores import is_local

# Rough figures, in bytes of uncompressed Parquet a second.
SCAN_RATE = 300e6  # one of the driver's threads, decoding
SPARK_RATE = 150e6  # one of Spark's cores, decoding
DRIVER_JVM_RATE = 250e6  # all rows of remote tasks, on their way to Python
REMOTE_RATE = 100e6  # one stream from a remote store
JOB_SECONDS = 0.3
OPEN_SECONDS = {"local": 0.002, "remote": 0.05}  # to open a split and read its footer
SAMPLED_SPLITS = 5


class Workload(NamedTuple):
    """The size of a scan: the bytes to decode, the share of rows that pass, and the time to fetch all splits."""

    bytes: float
    passing_share: float
    fetch_seconds: float

    def scan_seconds(self, threads: int) -> float:
        return (self.bytes / SCAN_RATE + self.fetch_seconds) / threads

    def bulk_seconds(self, tasks: int) -> float:
        in_tasks = (self.bytes / SPARK_RATE + self.fetch_seconds) / tasks
        return JOB_SECONDS + max(in_tasks, self.bytes * self.passing_share / DRIVER_JVM_RATE)


def estimate_workload(reader: Reader, splits: Sequence[Split]) -> Workload:
    """Extrapolate from the footers and the first rows of a few splits, spread over the table. Raises `Declined`."""
    sample = splits[:: -(-len(splits) // SAMPLED_SPLITS)]
    decoded_bytes = 0
    passing_bytes = 0.0
    for split in sample:
        if groups := reader.row_groups(split):
            size = sum(group_bytes for _, group_bytes in groups)
            middle_group, _ = groups[len(groups) // 2]
            decoded_bytes += size
            passing_bytes += size * reader.passing_share(split, middle_group)
    scale = sum(split.length for split in splits) / max(sum(split.length for split in sample), 1)
    if is_local(splits[0].uri):
        fetch_seconds = len(splits) * OPEN_SECONDS["local"]
    else:
        fetch_seconds = len(splits) * OPEN_SECONDS["remote"] + scale * decoded_bytes / REMOTE_RATE
    return Workload(scale * decoded_bytes, passing_bytes / max(decoded_bytes, 1), fetch_seconds)
