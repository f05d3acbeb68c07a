"""Apply the fitted features and write all sets as datasets, in one Spark job."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import (
    RANKED,
    CoverageCounter,
    Encoder,
    OutputColumn,
    PackedRows,
    Ragged,
    RankedWriter,
    encoded_batches,
    to_arrow,
)

from .._artifacts.records import FeatureCoverage, SetRecord
from .._assembly.drift import gaps_of
from .._assembly.inputs import Inputs
from .._config.config import Config
from .labels import TargetColumns, target_dtypes
from .sets import DataSplits, PieceRows, SetSize
from .split import TEST, TRAIN

READERS = 16


def store_sets(
    sets: DataSplits,
    sizes: Mapping[str, SetSize],
    transform: Transform,
    earlier: Transform | None,
    config: Config,
    label_dtype: str,
    folder: Folder,
) -> tuple[dict[str, SetRecord], dict[str, FeatureCoverage]]:
    """Write each set as a dataset. Return the sets' records, and each feature's coverage of the training rows.

    `earlier` is the transform that this one extends, in a warm start.
    """
    inputs = Inputs(transform)
    dtypes = target_dtypes(config, label_dtype)
    longest = max([*transform.columns, *transform.spec], key=len)
    # These are longer than any column's or feature's name, so they clash with none.
    aliases = {key: f"{longest}_{key}" for key in dtypes}
    spec = inputs.spec() | {key: bridge.Tensor(aliases[key], dtype=dtype) for key, dtype in dtypes.items()}

    first = sets.tables[0]
    earlier_sizes = earlier.sizes if earlier else {}
    encoding = _Encoding(
        transform._encoder, transform._layout.columns, inputs.vectors, earlier_sizes, first.table.folder
    )
    no_rows = encoding.arrays([output.no_rows() for output in encoding.outputs])
    types = {"label": _label_type(first.targets), "weight": pa.float64(), "group": pa.int64()}
    fields = [(output.name, array.type) for output, array in zip(encoding.outputs, no_rows, strict=True)]
    schema = pa.schema(fields + [(aliases[key], types[key]) for key in dtypes])

    pieces = [piece for table in sets.tables for piece in table.table.pieces]
    list_bytes = sum(piece.list_bytes for piece in pieces) / sum(piece.rows for piece in pieces)
    list_bytes = max(list_bytes - sum(4 * len(inputs.spans[name]) for name in inputs.vectors), 0)
    folders = [folder.child(name) for name in sizes]
    writer = RankedWriter(schema, spec, folders, [size.rows for size in sizes.values()], list_bytes)
    digests = writer.write(sets.flow(functools.partial(encoding.packed, writer), RANKED))
    stored = {name: SetRecord(*size, digest) for (name, size), digest in zip(sizes.items(), digests, strict=True)}

    with ThreadPoolExecutor(READERS) as pool:
        files = pool.map(first.table.folder.read, [f"{piece.file}.gaps" for piece in first.table.pieces])
        counts = functools.reduce(np.add, (np.frombuffer(file, np.int64) for file in files))
    return stored, gaps_of(transform, counts)


def _label_type(targets: TargetColumns) -> pa.DataType:
    if targets.several:
        return pa.list_(pa.float64(), len(targets.labels))
    return pa.bool_() if targets.is_binary or not targets.labels else pa.float64()


@dataclass(frozen=True)
class _Encoding:
    """Encodes pieces in a task. It writes each piece's counts of missing and unseen values beside it, in `scratch`."""

    encoder: Encoder
    outputs: Sequence[OutputColumn]
    vectors: Sequence[str]
    earlier_sizes: Mapping[str, int]
    scratch: Folder

    def arrays(self, encoded: Sequence[Ragged]) -> list[pa.Array]:
        return [to_arrow(rows, output.name in self.vectors) for output, rows in zip(self.outputs, encoded, strict=True)]

    def packed(self, writer: RankedWriter, rows: PieceRows) -> Iterator[PackedRows]:
        ranks = rows.ranks
        counter = CoverageCounter(self.encoder, self.earlier_sizes)
        gaps = counter, rows.sets == TRAIN
        for part, encoded in encoded_batches(self.encoder, self.outputs, rows.columns, rows.piece.start, gaps):
            arrays = self.arrays(encoded)
            arrays += [to_arrow(Ragged(values[part]), fixed_size=True) for values in rows.targets.values()]
            kept = rows.sets[part] <= TEST
            if not kept.all():
                arrays = [array.filter(kept) for array in arrays]
            yield from writer.packed(arrays, rows.sets[part][kept], ranks[part][kept], rows.hashes.ties[part][kept])
        self.scratch.publish(f"{rows.piece.file}.gaps", counter.counts.tobytes())
