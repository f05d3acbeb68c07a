"""Shapley values by input column."""

import csv
import itertools
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from clicks import click_table
from outcomes import outcome_table
from support import TESTS

from tensorspan import jobs
from tensorspan.jobs._artifacts.verify import verify_run
from tensorspan.jobs._cli import main

COLUMNS = ["a", "b", "c", "city", "tags", "shop_id"]


def six_columns(rows, seed):
    """A synthetic table whose label depends on a product of three columns."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, rows))
    city, tags = rng.integers(3, size=(2, rows))
    columns = [
        a,
        b,
        c,
        np.array(["x", "y", "z"])[city],
        [["p", "q"][:count] for count in tags],
        rng.integers(5, size=rows),
    ]
    return pa.table(dict(zip(COLUMNS, columns, strict=True)) | {"y": 50 + 10 * (a + a * b * (city - 1) + tags * c)})


@pytest.fixture(scope="module")
def six(spark, tmp_path_factory):
    """A run, and its background as raw records: the validation file has no more rows than a background takes."""
    folder = tmp_path_factory.mktemp("six")
    background = six_columns(64, 1)
    pyarrow.parquet.write_table(six_columns(3000, 0), folder / "train.parquet")
    pyarrow.parquet.write_table(background, folder / "valid.parquet")
    config = {
        "data": {"label": "y", "task": "regression", "valid": folder / "valid.parquet"},
        "model": {"embedding_dim": 4, "hidden": [32]},
        "optimizer": {"learning_rate": 0.01},
        "train": {"epochs": 6, "batch_size": 64},
    }
    return jobs.train(folder / "train.parquet", folder / "run", config), background.to_pylist()


def exact_shapley_values(run, record, background):
    """Apply the definition, with `predict` on raw records for the value of each coalition."""
    coalitions = [set(own) for size in range(7) for own in itertools.combinations(COLUMNS, size)]
    rows = [other | {name: record[name] for name in coalition} for coalition in coalitions for other in background]
    worth = dict(
        zip(map(frozenset, coalitions), run.predict(rows).reshape(len(coalitions), -1).mean(axis=1), strict=True)
    )
    return [
        sum((worth[own | {name}] - worth[own]) / (6 * math.comb(5, len(own))) for own in worth if name not in own)
        for name in COLUMNS
    ]


def values_of(table):
    return np.column_stack([table[f"contribution_{name}"] for name in COLUMNS])


def test_contributions_are_near_the_exact_shapley_values_and_nearer_with_more_orders(six):
    run, background = six
    records = six_columns(12, 2).to_pylist()
    exact = np.array([exact_shapley_values(run, record, background) for record in records])
    errors = [np.linalg.norm(values_of(run.contributions(records, orders=n)) - exact) for n in (1, 64)]
    assert 0 < errors[1] < errors[0] / 3 and errors[0] < 0.06 * np.linalg.norm(exact)
    assert run.contributions(records)["base"][0].as_py() == pytest.approx(run.predict(background).mean(), rel=1e-6)


def test_contributions_add_up_follow_the_seed_and_ignore_the_other_rows(six):
    run, _ = six
    rows = six_columns(200, 3)
    table = run.contributions(rows)
    np.testing.assert_allclose(values_of(table).sum(axis=1) + table["base"], run.predict(rows), rtol=1e-6)
    assert run.contributions(rows.to_pylist()[150]) == table.slice(150, 1)
    assert run.contributions(rows, seed=1) != table and run.contributions(rows[:0]).schema == table.schema


def test_classes_and_several_labels_on_the_executors(several, equipped):
    run, rows = jobs.load(several / "run"), outcome_table(30, seed=2)
    table, predicted = run.contributions(rows), run.predict(rows)

    def total(label):
        return sum(np.array(table[name].to_pylist()) for name in table.column_names if name.endswith(f"_{label}"))

    np.testing.assert_allclose(1 / (1 + np.exp(-total("click"))), predicted["prediction_click"], rtol=1e-4)
    np.testing.assert_allclose(total("spend"), predicted["prediction_spend"], rtol=1e-6)
    odds = np.exp(total("size"))
    np.testing.assert_allclose(odds / odds.sum(axis=1, keepdims=True), predicted["probability_size"], rtol=1e-4)
    assert (
        abs(table["contribution_age_spend"].to_numpy()).mean()
        > 10 * abs(table["contribution_noise_spend"].to_numpy()).mean()
    )

    frame = equipped.createDataFrame(rows.select(run.transform.columns).to_pylist()).repartition(3)
    found = {row.age: row.asDict() for row in run.contributions(frame, keep=["age"]).collect()}
    for age, expected in zip(rows["age"].to_pylist(), table.to_pylist(), strict=True):
        assert found[age] == {"age": age} | expected


def test_the_command_writes_contributions_beside_the_prediction(trained, spark, tmp_path, monkeypatch):
    """This run has crossed and weighted features, which read two columns each."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.disable", lambda: None)
    pyarrow.parquet.write_table(click_table()[:20], tmp_path / "in.parquet")
    arguments = [
        trained / "run",
        tmp_path / "in.parquet",
        "--out",
        tmp_path / "out.csv",
        "--keep=row",
        "--contributions",
    ]
    assert main(["predict", *map(str, arguments)]) == 0
    with open(tmp_path / "out.csv") as file:
        header, *rows = csv.reader(file)
    assert header[:3] == ["row", "prediction", "base"] and {"contribution_city", "contribution_shares"} <= set(header)
    values = np.array(rows, float)
    np.testing.assert_allclose(1 / (1 + np.exp(-values[:, 2:].sum(axis=1))), values[:, 1], rtol=1e-4)


def test_a_run_without_a_background_takes_the_same_rows_from_its_data(several, tmp_path):
    rows = outcome_table(3)
    shutil.copytree(several / "run", tmp_path / "run", ignore=shutil.ignore_patterns("background.npz"))
    assert jobs.load(tmp_path / "run").contributions(rows) == jobs.load(several / "run").contributions(rows)
    shutil.rmtree(tmp_path / "run" / "data")
    with pytest.raises(jobs.JobError, match="no rows to compare with"):
        jobs.load(tmp_path / "run").contributions(rows)


@pytest.mark.parametrize("name", ["run-2", "background-1"])
def test_a_stored_run_explains_its_prediction(name):
    run = jobs.load(TESTS / "fixtures" / name)
    record = {"country": "NA", "dose": 0.3}
    (explained,) = run.contributions(record).to_pylist()
    odds = np.exp(np.sum(list(explained.values()), axis=0))
    assert odds / odds.sum() == pytest.approx(run.predict(record)["probability"][0], rel=1e-5)
    assert "background.npz" not in verify_run(run._stored)


def test_what_cannot_be_explained_is_refused(several, on_events):
    run = jobs.load(several / "run")
    with pytest.raises(jobs.JobError, match="orders must be a whole number from 1 to 1,024, not 0"):
        run.contributions(outcome_table(1), orders=0)
    with pytest.raises(jobs.JobError, match="no columns to explain by"):
        jobs.load(on_events / "run").contributions({"user": 1})
    with pytest.raises(jobs.JobError, match="1 are too few for that"):
        run.importance(outcome_table(1))
