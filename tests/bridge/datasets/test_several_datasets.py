"""Several stored datasets, opened as one."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from tensorspan import bridge
from tensorspan.bridge import DatasetError, Tensor

SPEC = {"id": Tensor(), "tags": Tensor(pad=-1), "bag": Tensor("tags", ragged=True), "name": Tensor()}


def day(number, rows):
    ids = range(100 * number, 100 * number + rows)
    tags = [list(range(id % (number + 2))) for id in ids]
    types = pa.schema({"id": pa.int64(), "tags": pa.list_(pa.int64()), "name": pa.string()})
    return pa.table([ids, tags, [f"é{id}" * number for id in ids]], schema=types)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """A folder with four days, of which one is empty and one has its keys in another order, and with their union."""
    folder = tmp_path_factory.mktemp("joined")
    tables = [day(number, rows) for number, rows in enumerate([30, 0, 51, 7])]
    for number, table in enumerate(tables):
        bridge.materialize(table, folder / f"days/0{number}", dict(reversed(SPEC.items())) if number == 2 else SPEC)
    bridge.materialize(pa.concat_tables(tables), folder / "union", SPEC)
    (folder / "days" / "_SUCCESS").touch()
    return folder


def listed(batches):
    return [{key: array.tolist() for key, array in batch.items()} for batch in batches]


@pytest.mark.parametrize(
    "options", [{}, {"seed": 3, "epoch": 2}, {"seed": 3, "shard": (1, 2), "last": "pad"}, {"seed": 3, "start": 4}]
)
def test_batches_are_those_of_one_dataset_with_all_rows(days, options):
    joined = pickle.loads(pickle.dumps(bridge.open(days / "days/*")))
    union = bridge.open(days / "union")
    assert joined.schema == union.schema and len(joined) == 88
    assert listed(joined.batches(8, **options)) == listed(union.batches(8, **options))


def test_a_list_keeps_its_order_and_nothing_is_written(days):
    before = sorted(days.rglob("*"))
    joined = bridge.open([days / "days/03", str(days / "days/0[01]")])
    assert joined[:]["id"].tolist() == [*range(300, 307), *range(30)] and joined[:]["tags"].shape == (37, 4)
    assert joined.digest != bridge.open([days / "days/0[01]", days / "days/03"]).digest
    assert bridge.open([days / "union"]).digest == bridge.open(days / "union").digest
    joined.verify()
    assert sorted(days.rglob("*")) == before


def test_a_folder_that_is_really_named_like_a_pattern_wins(tmp_path):
    for value, name in enumerate(["day[1]", "day1"]):
        bridge.materialize(pa.table({"x": [value]}), tmp_path / name / "rows")
    assert bridge.open(tmp_path / "day[1]" / "rows")[:]["x"].tolist() == [0]
    assert bridge.open(tmp_path / "day[1]" / "r*")[:]["x"].tolist() == [0]
    assert bridge.open(tmp_path / "day*" / "rows")[:]["x"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("one", "other", "pads", "message"),
    [
        ({"x": [1]}, {"x": [1], "y": [2]}, (None, None), r"b has 'y', which \S+a lacks"),
        ({"x": [1]}, {"x": [1.0]}, (None, None), r"'x' is int64 \(n\) in \S+a, and float64 \(n\) in \S+b"),
        ({"x": [[1, 2]]}, {"x": [[1, 2, 3]]}, (None, None), r"different lengths: 2 in \S+a, 3 in \S+b"),
        ({"x": [[1]]}, {"x": [[1]]}, (0, -1), "padded with -1"),
    ],
)
def test_unlike_columns_are_named(tmp_path, one, other, pads, message):
    bridge.materialize(pa.table(one), tmp_path / "a", pad=pads[0])
    bridge.materialize(pa.table(other), tmp_path / "b", pad=pads[1])
    with pytest.raises(DatasetError, match=message):
        bridge.open(tmp_path / "*")


def test_no_day_is_doubled_or_passed_over_in_silence(days, tmp_path):
    with pytest.raises(DatasetError, match="00 is named twice"):
        bridge.open([days / "days/*", days / "days/00"])
    with pytest.raises(DatasetError, match="no folder matches"):
        bridge.open(days / "days/1*")
    with pytest.raises(DatasetError, match="list of paths is empty"):
        bridge.open([])
    bridge.materialize(pa.table({"x": [1]}), tmp_path / "01")
    (tmp_path / "02").mkdir()  # its job hasn't ended
    with pytest.raises(DatasetError, match="02"):
        bridge.open(tmp_path / "0*")


def test_damage_is_reported_with_its_own_folder(tmp_path):
    for name in "ab":
        bridge.materialize(pa.table({"x": np.arange(100)}), tmp_path / name)
    joined = bridge.open(tmp_path / "*")
    path = max(joined.files)
    with open(path, "r+b") as file:
        file.seek(500)
        file.write(b"wrong")
    with pytest.raises(DatasetError, match=f"{path} is damaged"):
        joined[150:160]


def test_a_link_to_a_day_does_not_double_its_rows(tmp_path):
    bridge.materialize(pa.table({"x": [1]}), tmp_path / "01")
    (tmp_path / "latest").symlink_to("01")
    with pytest.raises(bridge.DatasetError, match=r"latest is named twice, also as .*01"):
        bridge.open(tmp_path / "*")
