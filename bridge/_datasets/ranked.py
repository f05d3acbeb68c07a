"""Write several new datasets in one job, each sorted by its rows' ranks, which are uniformly distributed hashes."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from .._arrow.ragged import offsets_of
from .._base.storage import Folder
from .._convert.convert import Converter
from .._convert.leaf import Defaults
from .._convert.plan import make_plan
from .._convert.spec import Spec
from .._exchange.packed import PackedRows, argsort_with_ties, range_partition, split_by_bucket
from .._exchange.pipeline import Report, Reports, ShufflePipeline
from .._exchange.row_format import RowFormat
from .._exchange.rows import head_bytes
from . import manifest as _manifest
from .reports import keep_only_manifest_files, manifest_of
from .write import FILE_BYTES, write_files

SIGN = np.uint64(1 << 63)


class RankedWriter:
    """Shuffles rows into buckets, each of which covers a range of one dataset's ranks and becomes one file.

    `rows` has each dataset's number of rows, and `list_bytes` estimates the bytes of one row's lists. For the spec's
    keys that are matrices of ids, `id_counts` has the number of ids in each column.
    """

    def __init__(
        self,
        schema: pa.Schema,
        spec: Spec,
        folders: Sequence[Folder],
        rows: Sequence[int],
        list_bytes: float,
        id_counts: Mapping[str, Sequence[int]],
    ) -> None:
        self._plan = make_plan(schema, spec, Defaults())
        self._folders = folders
        self._into = f"data-{uuid.uuid4().hex}"
        layout = self._plan.layout
        row_bytes = head_bytes(layout.no_rows()) + list_bytes
        self._files = np.array([math.ceil(count * row_bytes / FILE_BYTES) for count in rows])
        self._first_files = offsets_of(self._files)
        column_of = {output.name: output.columns[0] for output in layout.outputs}
        self._format = RowFormat(layout.no_rows(), {column_of[key]: counts for key, counts in id_counts.items()})
        self._dtype = np.dtype([("rank", "i8"), ("tie", "u8"), *self._format.fields])

    def packed(
        self, columns: Sequence[pa.Array], datasets: np.ndarray, ranks: np.ndarray, ties: np.ndarray
    ) -> Iterator[PackedRows]:
        """Convert rows and pack them for the shuffle. `datasets` has the index of each row's folder.

        Rows are later sorted by their int64 `ranks`, and equal ranks by `ties`.
        """
        file_in_dataset = range_partition(ranks.view(np.uint64) ^ SIGN, self._files.take(datasets))
        buckets = (self._first_files.take(datasets) + file_in_dataset).astype(np.int32)
        batch = pa.record_batch([columns[position] for (position,) in self._plan.paths], [""] * len(self._plan.paths))
        start = 0
        for parts in Converter(self._plan, keeps_all=True).convert([batch]):
            converted = slice(start, start + parts[0].rows)
            rows = np.empty(parts[0].rows, self._dtype)
            rows["rank"] = ranks[converted]
            rows["tie"] = ties[converted]
            payloads = self._format.pack(parts, rows)
            yield PackedRows(rows, buckets[converted], payloads)
            start = converted.stop

    def write(self, pipeline: ShufflePipeline) -> tuple[list[str], Reports]:
        """Write the rows from `packed` that a pipeline yields. Return the datasets' digests, and its reports."""
        for folder in self._folders:
            folder.make(self._into)
        reports = pipeline.shuffled(self._dtype, self._write_files).collect_reports()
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
            in_order = part.take(argsort_with_ties(part.rows["rank"].copy(), part.rows["tie"]))
            data = self._format.unpack(in_order.rows, in_order.payloads)
            folder = self._folders[self._dataset_of(bucket)]
            written = write_files([data], bucket, layout, folder, self._into)
            yield Report("file", written | {"files": [tuple(file) for file in written["files"]]})
