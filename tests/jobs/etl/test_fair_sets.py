"""Nothing that the ETL does lets a run's metrics flatter it."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pytest

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._etl.times import cut_off, has_reached, positions

RAW = {"kind": "numeric", "scale": "raw"}
RANDOM = np.random.default_rng(0)
NOISE = {"x": np.arange(1000), "z": RANDOM.normal(size=1000), "y": RANDOM.random(1000) < 0.3}
REGRESSION = {"label": "y", "task": "regression"}


def prepared(spark, folder, columns, data=None, partitions=None, **config):
    """Return the record, and each set's arrays. The first of the numbers is `x`."""
    frame = dataframe_from_arrow(spark, pa.table(columns))
    if partitions:
        frame = frame.repartition(partitions)
    jobs.prepare(frame, folder, {"data": data or {"label": "y"}, "features": {"_x": RAW | {"column": "x"}}} | config)
    record = json.loads((folder / "prepared.json").read_text())
    return record, {name: bridge.open(folder / name)[:] for name in record["sets"]}


def xs_of(sets):
    return [set(arrays["numbers"][:, 0]) for arrays in sets.values()]


def rows_of(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


@pytest.mark.parametrize(
    ("rows", "data"),
    [
        (np.tile(np.arange(1000), 2), {"label": "y"}),
        (np.concatenate([np.arange(1000), np.repeat(np.flatnonzero(NOISE["y"]), 9)]), {"label": "y"}),
        (np.concatenate([np.arange(1000), np.arange(100)]), {"label": "z", "task": "regression"}),
    ],
    ids=["every row twice", "oversampled positives", "a tenth twice"],
)
def test_copies_stay_in_one_set_whatever_their_ids(spark, tmp_path, rows, data):
    _, sets = prepared(spark, tmp_path, rows_of(NOISE, rows) | {"row_id": np.arange(len(rows))}, data)
    assert sum(map(len, xs_of(sets))) == 1000
    assert sum(len(arrays["label"]) for arrays in sets.values()) == len(rows)


@pytest.mark.filterwarnings("ignore:column .x. all but gives")
@pytest.mark.parametrize("case", ["independent columns", "columns of one shop"])
def test_rows_that_are_equal_by_chance_are_spread_over_the_sets(spark, tmp_path, case):
    random = np.random.default_rng(1)
    if case == "independent columns":
        x = random.integers(0, 900, 3000)
        columns = {"x": x, "y": x % 7 < 2}
    else:
        x = random.integers(0, 500, 3000)
        columns = {"x": x, "size": x * 7 % 311, "town": x * 3 % 101, "y": random.random(3000) < 0.3}
    _, sets = prepared(spark, tmp_path, columns)
    train, test = ({*zip(sets[name]["numbers"][:, 0], sets[name]["label"], strict=True)} for name in ("train", "test"))
    assert len(test & train) > 0.7 * len(test)


@pytest.mark.filterwarnings("ignore:column .x. all but gives")
@pytest.mark.parametrize("positives", [4, 66])
def test_each_set_of_a_small_table_gets_both_classes(spark, tmp_path, positives):
    _, sets = prepared(spark, tmp_path, {"x": np.arange(70), "y": np.arange(70) < positives})
    assert all(set(arrays["label"]) == {0, 1} for arrays in sets.values())
    assert sum(map(len, xs_of(sets))) == 70


def test_each_set_gets_both_classes_of_each_of_several_labels(spark, tmp_path):
    columns = {"x": np.arange(200), "a": np.arange(200) < 3, "b": np.arange(200) < 197}
    _, sets = prepared(spark, tmp_path, columns, {"labels": {"a": {}, "b": {}}})
    assert all(set(labels) == {0, 1} for arrays in sets.values() for labels in arrays["label"].T)


@pytest.mark.parametrize(
    ("texts", "start"),
    [
        (["99", "300", "1e3"], "300"),
        (["99", "300", "+1000"], 100),
        (["2024-2-9", "2024-02-10", "2024/11/1"], "2024-02-10"),
        (["2024-03-01T08:59:59.5+09:00", "2024-03-01 00:00:00Z", "2024-02-29T20:00-05:00"], "2024-03-01T00:00"),
        (["2024-9", "2024-10", "2025-01"], "2024-10"),
        (["2024-W9", "2024-W10", "2025-W01"], "2024-W10"),
        (["2023Q4", "2024Q1", "2024Q2"], "2024Q1"),
    ],
)
def test_text_is_ordered_as_the_numbers_or_times_in_it(texts, start):
    start = cut_off(start, pa.string(), "day")
    assert has_reached(pa.array(texts), start).tolist() == [False, True, True]
    assert (np.diff(positions(pa.array(texts), start.is_time)) > 0).all()


def test_a_text_time_is_the_calendars_or_none():
    texts = ["2021-W01-1", "2020-W53-7", "2024-02-29 23:59", "2023-02-29", "2024-01-00", "2024-W54", "2024-01-01 25:00"]
    expected = np.array(["2021-01-04", "2021-01-03", "2024-02-29T23:59"], "datetime64[us]").astype(np.int64)
    np.testing.assert_array_equal(positions(pa.array(texts), True), [*expected, *[np.nan] * 4])


def test_text_in_another_order_than_the_years_needs_its_pattern(spark, tmp_path):
    months = np.arange(360) % 12 + 1
    columns = {"x": months, "day": [f"{month}/1/2024" for month in months], "y": np.arange(360) % 5 == 0}
    split = {"time": "day", "valid": "2024-10-01", "test": "2024-11-01"}
    with pytest.raises(jobs.JobError, match=r"such as '1/1/2024'.*date_format"):
        prepared(spark, tmp_path / "refused", columns, split=split)
    with pytest.raises(jobs.JobError, match=r"cut-off '11/1/2024'.*such as 2024-01-31"):
        prepared(spark, tmp_path / "refused", columns, split=split | {"test": "11/1/2024"})
    _, sets = prepared(spark, tmp_path / "out", columns, {"label": "y", "date_format": "M/d/yyyy"}, split=split)
    assert xs_of(sets) == [set(range(1, 10)), {10}, {11, 12}]


def test_a_split_by_time_without_cut_offs_holds_out_the_newest_tenths(spark, tmp_path):
    days = np.arange(1000) // 50
    columns = {"x": days, "day": (days + 19723).astype("datetime64[D]"), "y": NOISE["y"]}
    record, sets = prepared(spark, tmp_path, columns, split={"time": "day"})
    assert xs_of(sets) == [set(range(16)), {16, 17}, {18, 19}]
    assert [record["config"]["split"][key] for key in ("valid", "test")] == ["2024-01-17", "2024-01-19"]


def test_a_copy_of_a_numeric_label_is_left_out_and_a_good_predictor_stays(spark, tmp_path):
    y = np.round(100 + 20 * NOISE["z"], 2)
    good = y + np.random.default_rng(2).normal(0, 0.2, 1000)
    copies = {"gross": np.round(y * 1.19, 2), "log": np.log(y), "rest": np.where(NOISE["y"], np.nan, 500 - y)}
    columns = {"x": NOISE["x"], "y": y, "good": good, **copies}
    with pytest.warns(match="'gross': it is a copy of the label 'y'"):
        record, _ = prepared(spark, tmp_path / "out", columns, REGRESSION)
    assert record["left_out"].keys() == copies.keys() and "good" in record["features"]
    dropped, _ = prepared(spark, tmp_path / "dropped", columns, REGRESSION | {"drop": list(copies)})
    assert record["sets"] == dropped["sets"]
    named, _ = prepared(spark, tmp_path / "named", columns, REGRESSION, features={"gross": {"kind": "numeric"}})
    assert "gross" in named["features"]


def test_a_renamed_copy_of_classes_is_left_out_and_a_finer_column_stays(spark, tmp_path):
    x = np.arange(3000)
    rare = x % 300 == 0
    columns = {"x": x, "size": x % 3, "rare": rare, "name": np.array(["s", "m", "l"])[x % 3], "finer": x % 6}
    columns["refund"] = pa.array(["paid"] * 3000, mask=~rare)
    record, _ = prepared(spark, tmp_path, columns, {"labels": {"size": {"task": "multiclass"}, "rare": {}}})
    assert record["left_out"] == {
        "name": "it is a copy of the label 'size'",
        "refund": "it is a copy of the label 'rare'",
    }


def test_features_are_chosen_on_the_training_rows_alone(spark, tmp_path):
    x = np.arange(1000)
    columns = {"x": x, "y": NOISE["y"], "later": np.where(x < 800, 0, x), "level": np.where(x < 800, x % 5, x)}
    record, _ = prepared(spark, tmp_path, columns, split={"time": "x", "valid": 800, "test": 900})
    assert record["left_out"] == {"later": "it is constant"}
    assert set(record["features"]) == {"_x", "level", "level.piecewise", "level.value"}


def test_a_row_of_totals_is_left_out_unless_the_config_keeps_it(spark, tmp_path):
    y = np.round(50 + 10 * NOISE["z"], 2)
    columns = {"x": np.arange(1001), "y": np.append(y, np.round(y.sum()))}
    with pytest.warns(match="a row of totals is left out.*keep_totals"):
        record, _ = prepared(spark, tmp_path / "out", columns, REGRESSION)
    clean, _ = prepared(spark, tmp_path / "clean", rows_of(columns, slice(1000)), REGRESSION)
    assert record["sets"] == clean["sets"]
    _, sets = prepared(spark, tmp_path / "kept", columns, REGRESSION | {"keep_totals": True})
    assert sum(map(len, xs_of(sets))) == 1001


def test_numbers_of_both_signs_that_add_up_to_one_of_them_are_all_kept(spark, tmp_path):
    columns = {"x": np.arange(102), "y": np.append(np.tile([1.0, -1.0], 50), [1, 1])}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        _, sets = prepared(spark, tmp_path, columns, REGRESSION)
    assert sum(map(len, xs_of(sets))) == 102


def test_rows_without_weight_change_nothing_and_weights_dont_move_rows(spark, tmp_path):
    random = np.random.default_rng(3)
    columns = {"x": random.integers(0, 9, 600), "y": random.integers(0, 3, 600) * 1.0, "w": random.random(600) + 0.1}
    junk = {"x": np.tile([3, 10**6], 15), "y": np.tile([1, -99999, np.nan], 10), "w": np.zeros(30)}
    data = REGRESSION | {"weight": "w"}
    clean, sets = prepared(spark, tmp_path / "clean", columns, data, features={})
    with_junk = {name: np.concatenate([junk[name], values]) for name, values in columns.items()}
    record, _ = prepared(spark, tmp_path / "junk", with_junk, data, partitions=3, features={})
    assert (record["sets"], record["features"]) == (clean["sets"], clean["features"])
    _, scaled = prepared(spark, tmp_path / "scaled", columns | {"w": columns["w"] * 1000}, data, features={})
    for name, arrays in sets.items():
        np.testing.assert_array_equal(scaled[name]["weight"], arrays["weight"] * 1000)
