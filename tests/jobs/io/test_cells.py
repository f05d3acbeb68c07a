"""The rules about single cells, and the types that preserve them. This needs no Spark."""

import json

import pyarrow as pa
import pytest

from tensorspan.jobs._base.console import Console
from tensorspan.jobs._config.settings import Data
from tensorspan.jobs._io.cells.kinds import CellKind
from tensorspan.jobs._io.cells.stats import TextStats, stats_task
from tensorspan.jobs._io.cells.type_inference import lossless_type
from tensorspan.jobs._io.table import PassthroughColumns, ReadRequest


def stats_of(*partitions):
    """The statistics of one column that is copied to Parquet, with -999 as the user's word for a missing value."""
    request = ReadRequest(Data(missing=("-999",)), "", Console(False), carried=PassthroughColumns("parquet"))
    task = stats_task([0], ["x"], request)
    batches = [pa.RecordBatch.from_pydict({"corrupt": pa.nulls(len(cells)), "x": cells}) for cells in partitions]
    return TextStats.merged(json.loads(task([batch], None)) for batch in batches).columns[0]


def test_partitions_add_up_and_missing_cells_have_no_kind():
    stats = stats_of(["1", " soon ", "NA", "1"], ["-999", "later", "2.5", None, "-"])
    assert stats.kinds == CellKind.WHOLE | CellKind.DOT | CellKind.TEXT
    assert (stats.count(CellKind.WHOLE), stats.count(CellKind.TEXT), stats.example(CellKind.TEXT)) == (2, 2, "soon")


@pytest.mark.parametrize(
    ("cells", "type"),
    [
        (["0", "-9223372036854775808", "NA", "-999"], "long"),
        (["7", "0.30000000000000004", "1e-05", "1.0E-5"], "double"),
        (["7.0", "1.25"], "double"),
        (["true", "FALSE"], "boolean"),
        (["2024-02-29"], "date"),
        (["2024-02-29 23:59:59.123456"], "timestamp_ntz"),
        (["2024-02-29T00:00:00Z"], "timestamp"),
        (["NA"], None),
        (["7 "], None),
        (["7", "7.0"], None),
        (["007"], None),
        (["9223372036854775808"], None),
        (["9007199254740993", "0.5"], None),
        (["0.1234567890123456789"], None),
        (["1e+999"], None),
        (["2023-02-29"], None),
        (["2024-02-29", "2024-02-29 10:00"], None),
        (["2024-02-29T00:00:00+09:00"], None),
    ],
    ids=str,
)
def test_a_copied_column_gets_only_a_type_that_changes_no_cell(cells, type):
    assert lossless_type(stats_of(cells), has_times=True) == type
