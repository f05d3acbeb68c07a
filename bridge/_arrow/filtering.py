"""Filter a record batch. Where few rows are dropped, whole runs of rows are copied at a time."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from .values import count_true

# Arrow filters a list column item by item. From about this many bytes a run, one slice for each run is faster.
MIN_RUN_BYTES = 1 << 10


def filtered(batch: pa.RecordBatch, keep: pa.Array | None) -> pa.RecordBatch:
    """Return the rows for which the boolean array `keep` is true, or all rows if it is None."""
    if keep is None or count_true(keep) == len(keep):
        return batch
    if not count_true(keep) or not any(map(pa.types.is_nested, batch.schema.types)):
        return batch.filter(keep)
    is_kept = keep.fill_null(False).to_numpy(zero_copy_only=False)
    runs = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2)
    columns = []
    for column in batch.columns:
        if pa.types.is_nested(column.type) and column.nbytes >= MIN_RUN_BYTES * len(runs):
            columns.append(pa.concat_arrays([column.slice(start, stop - start) for start, stop in runs.tolist()]))
        else:
            columns.append(column.filter(keep))
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)
