"""Write several new datasets in one job, each sorted by its rows' ranks, which are uniformly distributed hashes."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from .._arrow.ragged import offsets_of
from .._base.storage import Folder
from .._convert.convert import Converter
from .._convert.leaf import Defaults
from .._convert.plan import make_plan
from .._convert.spec import Spec
from .._exchange.packed import PackedRows, range_partition, records, split_by_bucket
from .._exchange.pipeline import Report, Reports, ShufflePipeline
from .._exchange.rows import head_bytes, pack_rows, unpack_rows
from . import manifest as _manifest
from .reports import keep_only_manifest_files, manifest_of
from .write import FILE_BYTES, write_files

RANKED = np.dtype([("rank", "i8"), ("tie", "u8")])
SIGN = np.uint64(1 << 63)


class RankedWriter:
    """Shuffles rows into buckets, each of which covers a range of one dataset's ranks and becomes one file.

    `rows` has each dataset's number of rows, and `list_bytes` estimates the bytes of one row's lists.
    """

    def __init__(
        self, schema: pa.Schema, spec: Spec, folders: Sequence[Folder], rows: Sequence[int], list_bytes: float
    ) -> None:
        self._plan = make_plan(schema, spec, Defaults())
        self._folders = folders
        self._into = f"data-{uuid.uuid4().hex}"
        row_bytes = head_bytes(self._plan.layout.no_rows()) + list_bytes
        self._files = np.array([math.ceil(count * row_bytes / FILE_BYTES) for count in rows])
        self._first_files = offsets_of(self._files)

    def packed(
        self, columns: Sequence[pa.Array], datasets: np.ndarray, ranks: np.ndarray, ties: np.ndarray
    ) -> Iterator[PackedRows]:
        """Convert rows and pack them for the shuffle. `datasets` has the index of each row's folder.

        Rows are later sorted by their int64 `ranks`, and equal ranks by `ties`.
        """
        buckets = range_partition(ranks.view(np.uint64) ^ SIGN, self._files.take(datasets)) + self._first_files.take(
            datasets
        )
        order = PackedRows(records(RANKED, len(ranks), rank=ranks, tie=ties), buckets.astype(np.int32))
        batch = pa.record_batch([columns[position] for (position,) in self._plan.paths], [""] * len(self._plan.paths))
        start = 0
        for parts in Converter(self._plan, keeps_all=True).convert([batch]):
            sort_keys = order.slice(start, start + parts[0].rows)
            yield PackedRows(sort_keys.rows, sort_keys.buckets, pack_rows(parts))
            start += len(sort_keys)

    def write(self, pipeline: ShufflePipeline) -> tuple[list[str], Reports]:
        """Write the rows from `packed` that a pipeline yields. Return the datasets' digests, and its reports."""
        for folder in self._folders:
            folder.make(self._into)
        reports = pipeline.shuffled(RANKED, self._write_files).collect_reports()
        files = sorted(reports.pop("file", []), key=lambda file: file["partition"])
        digests = []
        for dataset, folder in enumerate(self._folders):
            dataset_files = [file for file in files if self._dataset_of(file["partition"]) == dataset]
            manifest = manifest_of(self._plan.layout, dataset_files)
            keep_only_manifest_files(folder, self._into, manifest, sync=False)
            folder.write_json(_manifest.NAME, manifest.to_json(), self._into)
            digests.append(manifest.digest)
        return digests, reports

    def _dataset_of(self, bucket: int) -> int:
        return int(np.searchsorted(self._first_files, bucket, "right")) - 1

    def _write_files(self, parts: Iterator[PackedRows]) -> Iterator[Report]:
        layout = self._plan.layout
        for bucket, part in split_by_bucket(parts):
            ranks = part.rows["rank"]
            order = np.argsort(ranks)
            if not np.diff(ranks[order]).all():
                order = np.lexsort((part.rows["tie"], ranks))
            data = unpack_rows(part.take(order).payloads, layout.no_rows())
            folder = self._folders[self._dataset_of(bucket)]
            written = write_files([data], bucket, layout, folder, self._into)
            yield Report("file", written | {"files": [tuple(file) for file in written["files"]]})
