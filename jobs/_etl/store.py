"""Apply the fitted features and write all sets as datasets, in one Spark job."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge._exchange.pipeline import Report, StepOutput
from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import ArrowEncoder, CoverageCounter, RankedWriter

from .._artifacts.records import FeatureCoverage, SetRecord
from .._assembly.drift import gaps_of
from .._assembly.inputs import Inputs
from .._config.config import Config
from .label_means import TrainingMeans
from .labels import TargetColumns, target_dtypes
from .sets import DataSplits, PieceRows, SetSize
from .split import TEST, TRAIN


def store_sets(
    sets: DataSplits,
    sizes: Mapping[str, SetSize],
    transform: Transform,
    earlier: Transform | None,
    training_means: TrainingMeans | None,
    config: Config,
    label_dtype: str,
    folder: Folder,
) -> tuple[dict[str, SetRecord], dict[str, FeatureCoverage]]:
    """Write each set as a dataset. Return the sets' records, and each feature's coverage of the training rows.

    `earlier` is the transform that this one extends, in a warm start. `training_means` encodes the training rows, if
    there are label means.
    """
    inputs = Inputs(transform)
    dtypes = target_dtypes(config, label_dtype)
    longest = max([*transform.columns, *transform.spec], key=len)
    # These are longer than any column's or feature's name, so they clash with none.
    aliases = {key: f"{longest}_{key}" for key in dtypes}
    spec = inputs.spec() | {key: bridge.Tensor(aliases[key], dtype=dtype) for key, dtype in dtypes.items()}

    encoder = transform._arrow_encoder(fixed_size=[*inputs.vectors, *transform._label_means])
    types = {"label": _label_type(sets.tables[0].targets), "weight": pa.float64(), "group": pa.int64()}
    schema = pa.schema([*encoder.fields(), *(pa.field(aliases[key], types[key]) for key in dtypes)])

    folders = [folder.child(name) for name in sizes]
    set_rows = [size.rows for size in sizes.values()]
    id_counts = {"ids": [transform.sizes[name] for name in inputs.fields]} if inputs.fields else {}
    writer = RankedWriter(schema, spec, folders, set_rows, _list_bytes(sets, inputs), id_counts)
    earlier_sizes = earlier.sizes if earlier else {}
    digests, reports = writer.write(
        sets.pipeline(functools.partial(_encode_piece, encoder, earlier_sizes, training_means, writer))
    )
    stored = {name: SetRecord(*size, digest) for (name, size), digest in zip(sizes.items(), digests, strict=True)}
    return stored, gaps_of(transform, np.sum(reports["coverage"], axis=0))


def _list_bytes(sets: DataSplits, inputs: Inputs) -> float:
    """Estimate the bytes of one stored row's lists. Dense vectors have a fixed size, and so don't count."""
    pieces = [piece for table in sets.tables for piece in table.table.pieces]
    with_vectors = sum(piece.list_bytes for piece in pieces) / sum(piece.rows for piece in pieces)
    vector_bytes = sum(4 * len(inputs.spans[name]) for name in inputs.vectors)
    return max(with_vectors - vector_bytes, 0)


def _label_type(targets: TargetColumns) -> pa.DataType:
    if targets.several:
        return pa.list_(pa.float64(), len(targets.labels))
    return pa.bool_() if targets.is_binary or not targets.labels else pa.float64()


def _encode_piece(
    encoder: ArrowEncoder,
    earlier_sizes: Mapping[str, int],
    means: TrainingMeans | None,
    writer: RankedWriter,
    rows: PieceRows,
) -> Iterator[StepOutput]:
    """Pack a piece's encoded rows for the writer, and report its training rows' missing and unseen values."""
    ranks = rows.ranks
    coverage = CoverageCounter(encoder.encoder, earlier_sizes)
    is_training = rows.sets == TRAIN
    stages = means.stages.of(rows) if means and is_training.any() else None
    for part, arrays in encoder.encode(rows.columns, rows.piece.start, coverage, is_training):
        if means and stages is not None:
            by_name = dict(zip((output.name for output in encoder.outputs), arrays, strict=True))
            arrays = list((by_name | means.replaced(by_name, is_training[part], stages[part])).values())
        arrays += [_target_array(values[part]) for values in rows.targets.values()]
        kept = rows.sets[part] <= TEST
        if not kept.all():
            arrays = [array.filter(pa.array(kept)) for array in arrays]
        yield from writer.packed(arrays, rows.sets[part][kept], ranks[part][kept], rows.hashes.ties[part][kept])
    yield Report("coverage", coverage.counts)


def _target_array(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
