"""A warm start on events has its parent's histories, and no warm start is evaluated on what its parent has learned."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from journeys import ITEMS, journeys, log_of

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.prepared import open_prepared
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._recommending.catalogue import keys_of
from tensorspan.jobs._run import stored_run
from tensorspan.jobs._tasks.downsampled import DownsampledRows
from tensorspan.jobs._tasks.parent_state import parent_state

JOURNEYS = journeys()
STORED = Path(__file__).parents[2] / "fixtures" / "events-1"


def lists_in(folder, name, key):
    values = bridge.features.load(folder / "features").vocabulary("item")["value"].to_pylist()
    rows = bridge.open(folder / name)[:]
    return [[int(values[id - 3]) for id in ids] for ids in np.split(rows[key], rows[f"{key}_offsets"][1:-1])]


def histories_of(folder, users):
    by_key = dict(zip(bridge.open(folder / "users")[:]["key"], lists_in(folder, "histories", "items"), strict=True))
    return {user: by_key[key] for user, key in zip(users, keys_of(pa.array(users)), strict=True)}


def first_checkpoint(parent, data):
    """The name of the folder with the checkpoint that a warm start on that prepared data begins from."""
    state = parent_state(stored_run(parent), open_prepared(folder_at(data)), Console(False))
    return Path(state.checkpoints.root).name.partition("-")[0]


def test_a_warm_start_keeps_all_histories_and_learns_new_items(on_events, spark, tmp_path):
    new = {user: [40 + (step + n) % 5 for step in range(5)] for n, user in enumerate(list(JOURNEYS)[200:])}
    overlap = {user: JOURNEYS[user] for user in list(JOURNEYS)[150:250]}
    late = pa.table({"user": ["u0"], "item": [30], "at": [-1]})
    log = pa.concat_tables([log_of(overlap), log_of(new, start=100), late])
    run = jobs.train(dataframe_from_arrow(spark, log), tmp_path, {"train": {"epochs": 4}}, init_from=on_events / "run")

    expected = {user: items + new.get(user, []) for user, items in JOURNEYS.items()} | {"u0": [30, *JOURNEYS["u0"]]}
    assert histories_of(tmp_path, list(JOURNEYS)) == expected
    assert run.recommend({"user": ["u5"]})["item"] == run.recommend({"history": [JOURNEYS["u5"]]})["item"]
    held_out = [lists_in(tmp_path / "data", name, "wanted") for name in ("valid", "test")]
    assert {item for lists in held_out for items in lists for item in items} == set(range(40, 45))
    assert first_checkpoint(on_events / "run", tmp_path / "data") == "refit"
    assert run.metrics["test"]["candidates"] == ITEMS + 6 and run.metrics["better_than_parent"]
    assert run.metrics["parent"]["recall@10"] == 0  # It has none of those items.
    assert run.recommend({"history": [[40, 41]]}, k=1)["item"].to_pylist() == [42]


@pytest.mark.parametrize(
    "equipped", ["spark", pytest.param("remote", marks=[pytest.mark.slow, pytest.mark.extended])], indirect=True
)
def test_one_more_day_is_split_by_user(on_events, equipped, tmp_path):
    day = pa.table({"user": [*JOURNEYS] * 2, "item": [50] * 400 + [51] * 400, "at": [100.5] * 800})
    jobs.prepare(dataframe_from_arrow(equipped, day), tmp_path, init_from=on_events / "run")
    valid, test = (lists_in(tmp_path, name, "wanted") for name in ("valid", "test"))
    assert all(sorted(items) == [50, 51] for items in valid + test)
    assert 80 < len(valid) < 160 and 80 < len(test) < 160


def test_on_the_parents_own_log_a_warm_start_begins_before_the_refit(on_events, tmp_path):
    parent = on_events / "run"
    jobs.prepare(on_events / "log.csv", tmp_path, init_from=parent)
    assert histories_of(tmp_path, list(JOURNEYS)) == JOURNEYS
    assert lists_in(tmp_path, "test", "wanted") == lists_in(parent / "data", "test", "wanted")
    assert first_checkpoint(parent, tmp_path) == first_checkpoint(parent, parent / "data") == "checkpoints"


def test_events_that_were_prepared_without_the_parent_are_refused(on_events):
    with pytest.raises(jobs.JobError, match="Prepare the data with --init-from too"):
        first_checkpoint(STORED, on_events / "run" / "data")


@pytest.mark.filterwarnings("ignore:this run is no better", "ignore:the run began with")
def test_a_stored_run_whose_histories_have_no_times_is_a_parent(spark, tmp_path):
    users = list(range(12))
    before = histories_of(STORED, users)
    later = {user: [*before[user][-2:], 50, 51, 52] for user in users[:6]}
    run = jobs.train(dataframe_from_arrow(spark, log_of(later)), tmp_path, init_from=STORED)
    assert histories_of(tmp_path, users) == before | {user: [*before[user], 50, 51, 52] for user in later}
    assert run.metrics["refit"] and 52 in run.recommend({"user": [7]}, k=99)["item"].to_pylist()


@pytest.mark.filterwarnings("ignore:this run is no better", "ignore:these rows are unlike")
def test_a_refit_on_a_table_learns_the_held_out_rows_and_no_child_is_evaluated_on_those(spark, tmp_path):
    def rows(start, stop):
        """The label is 0 in the first 300 rows, and 9 later."""
        return spark.sql(
            f"SELECT id AS at, sqrt(id) % 1 AS x, IF(id < 300, id % 2, 9) AS y FROM range({start}, {stop})"
        )

    def split(valid):
        return {"time": "at", "valid": valid, "test": valid + 150}

    config = {
        "data": {"label": "y", "task": "regression"},
        "split": split(300),
        "features": {"x": {"kind": "numeric"}},
        "model": {"name": "lr"},
        "optimizer": {"learning_rate": 0.3},
        "train": {"epochs": 1, "refit": True},
    }
    parent = jobs.train(rows(0, 600), tmp_path / "parent", config)
    assert parent.metrics["test"]["rmse"] == pytest.approx(8.5, abs=0.5)
    assert parent.evaluate(rows(450, 600).toPandas())["rmse"] < 7.7

    again = jobs.train(tmp_path / "parent" / "data", tmp_path / "again", {"train": {"refit": False}}, init_from=parent)
    assert again.metrics["parent"]["rmse"] == pytest.approx(parent.metrics["test"]["rmse"])

    later = rows(600, 1200).where("x > 0")
    child = jobs.train(later, tmp_path / "child", {"split": split(900), "train": {"refit": False}}, init_from=parent)
    assert child.metrics["parent"]["rmse"] < 7.7
    with pytest.raises(jobs.JobError, match="descends from has learned 100% of the rows"):
        first_checkpoint(tmp_path / "child", tmp_path / "parent" / "data")


def test_a_refit_takes_the_same_share_of_held_out_negatives_as_training_had(tmp_path):
    numbers = np.arange(4000)
    rows = DownsampledRows(bridge.materialize(pa.table({"label": numbers % 2, "row": numbers}), tmp_path), 100, 0.2)
    kept = bridge.Dataset(rows)[:]["row"]
    assert set(kept) >= {*range(100), *range(1, 4000, 2)} and len(set(kept)) == len(kept)
    assert (kept[100:] % 2 == 0).sum() == pytest.approx(0.2 * 1950, rel=0.15)


def test_a_short_day_trains_on_its_own_users_and_a_sample_and_keeps_every_history(on_events, spark, tmp_path):
    """One of the new events comes before all others of its user, and so lies outside that user's last run."""
    busy, *users = sorted(JOURNEYS, key=lambda user: -len(JOURNEYS[user]))[:25]
    new = {user: [50 + (step + n) % 8 for step in range(8)] for n, user in enumerate(users)}
    late = pa.table({"user": [busy], "item": [60], "at": [-1]})
    day = dataframe_from_arrow(spark, pa.concat_tables([log_of(new, start=100), late]))
    run = jobs.train(day, tmp_path / "day", {"train": {"epochs": 10}}, init_from=on_events / "run")

    expected = {user: items + new.get(user, []) for user, items in JOURNEYS.items()} | {busy: [60, *JOURNEYS[busy]]}
    assert histories_of(tmp_path / "day", list(JOURNEYS)) == expected
    trained = bridge.open(tmp_path / "day" / "data" / "refit")[:]["items"]
    assert (trained != 0).sum() < 0.6 * sum(map(len, expected.values()))
    values = run.transform.vocabulary("item")["value"].to_pylist()
    assert [(trained == 3 + values.index(item)).sum() for item in ("50", "54", "60")] == [24, 24, 1]
    assert first_checkpoint(on_events / "run", tmp_path / "day" / "data") == "refit"
    assert run.recommend({"history": [[10, 11, 12]]}, k=1)["item"].to_pylist() == [13]
    assert run.recommend({"history": [[50, 51]]}, k=1)["item"].to_pylist() == [52]

    # The times were copied too, so the whole log adds nothing, and the day in other partitions gives the same data.
    jobs.prepare(on_events / "log.csv", tmp_path / "again", init_from=run)
    assert histories_of(tmp_path / "again", list(JOURNEYS)) == expected
    jobs.prepare(day.repartition(3), tmp_path / "same", init_from=on_events / "run")
    assert (
        open_prepared(folder_at(tmp_path / "same")).identity == open_prepared(folder_at(tmp_path / "day/data")).identity
    )
