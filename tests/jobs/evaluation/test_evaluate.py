"""A run's metrics on other rows, its warnings of drift, and the importance of its columns."""

import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
from clicks import click_table
from outcomes import outcome_table
from sklearn import metrics

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._artifacts.run import flat_scores
from tensorspan.jobs._cli import main

TEST = outcome_table(1000, seed=1)


def changed(table, **columns):
    return pa.table({name: table[name] for name in table.column_names} | columns)


def test_a_file_and_local_rows_give_the_runs_own_test_metrics(several, spark):
    run = jobs.load(several / "run")
    expected = run.metrics["test"]
    for source in (several / "test.parquet", TEST, TEST.to_pandas()):
        found = run.evaluate(source)
        assert flat_scores(found) == pytest.approx(flat_scores(expected), rel=1e-5)
        assert list(flat_scores(found)) == list(flat_scores(expected))
        assert found["size"]["confusion"] == expected["size"]["confusion"]


def test_each_value_of_a_column_gets_the_metrics_of_its_rows(several, spark):
    """The slices are: ordinary ones, one of null, one with a single row, and one without any label."""
    run = jobs.load(several / "run")
    slices = np.arange(1000) % 3
    slices[5] = 7
    slices[np.flatnonzero(TEST["click"].is_null())[:9]] = 9
    table = TEST.append_column("a `b", pa.array(slices, mask=slices == 2))
    local, in_spark = (
        run.evaluate(source, by="a `b") for source in (table, dataframe_from_arrow(spark, table).repartition(3))
    )
    assert local.column_names == in_spark.column_names and local["a `b"].to_pylist() == [0, 1, 7, 9, None]
    for name in local.column_names:
        np.testing.assert_allclose(in_spark[name].to_numpy(), local[name].to_numpy(), rtol=1e-5, err_msg=name)
    row = local.to_pylist()[1]
    assert row == pytest.approx({"a `b": 1} | flat_scores(run.evaluate(table.filter(slices == 1))), rel=1e-5)
    assert np.isnan(local["auc_click"][3].as_py()) and local["rows_click"][3].as_py() == 0


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"click": ["1"] * 4 + ["xl"] * 6}, "label 'click' is .* at row .*one of training's classes"),
        ({"spend": [1.0] * 9 + [np.inf]}, "label 'spend' is inf at row 9"),
        ({"spend": ["1"] * 10}, "must be a number"),
        ({"w": [1, None] * 5}, "weight 'w' is missing at row 1"),
    ],
)
def test_a_wrong_label_is_named_with_its_row(several, columns, message):
    with pytest.raises(jobs.JobError, match=message):
        jobs.load(several / "run").evaluate(changed(TEST[:10], **columns))


def test_an_executors_error_about_a_label_reaches_the_caller(several, spark):
    frame = dataframe_from_arrow(spark, changed(TEST[:10], spend=[1.0] * 9 + [np.inf])).coalesce(1)
    with pytest.raises(jobs.JobError, match="label 'spend' is inf at row 9"):
        jobs.load(several / "run").evaluate(frame)


def test_no_rows_and_no_label_are_refused(trained, spark):
    run = jobs.load(trained / "run")
    for convert in (pa.table, lambda table: dataframe_from_arrow(spark, table)):
        with pytest.raises(jobs.JobError, match="no rows"):
            run.evaluate(convert(click_table()[:0]))
        with pytest.raises(ValueError, match="no column 'clicked'"):
            run.evaluate(convert(click_table().drop_columns("clicked")))


def test_columns_that_turn_null_or_upper_case_are_pointed_out(trained, spark, tmp_path, capsys, monkeypatch):
    run = jobs.load(trained / "run")
    table = click_table()[:500]
    drifted = changed(table, city=pc.utf8_upper(table["city"]), price=pa.nulls(500, pa.float64()))
    message = r"7\d% of the values of 'city' are unseen, against 0%; 'price' is missing in 100% of the rows, against 5%"
    for source in (drifted, dataframe_from_arrow(spark, drifted).repartition(3)):
        with pytest.warns(match=message):
            run.evaluate(source)
    with warnings.catch_warnings(action="error"):
        run.evaluate(table)
        run.evaluate(drifted[:2])  # which may be chance

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.disable", lambda: None)
    for name, rows in (("usual", table), ("drifted", drifted)):
        pyarrow.csv.write_csv(rows, tmp_path / f"{name}.csv")
        arguments = [str(trained / "run"), str(tmp_path / f"{name}.csv")]
        out = tmp_path / f"scores-of-{name}.csv"
        assert main(["predict", *arguments, "--out", str(out), "--keep=row", "--column=score"]) == 0
        assert pyarrow.csv.read_csv(out).column_names == ["row", "score"]
        assert ("'price' is missing in 100%" in capsys.readouterr().err) == (name == "drifted")
    assert main(["evaluate", *arguments, "--by", "best tag"]) == 0
    printed = capsys.readouterr()
    assert "'city' are unseen" in printed.err
    assert [line.split()[0] for line in printed.out.splitlines()] == ["best", *"abe"]


def test_importance_ranks_the_columns_that_make_the_labels(several, spark, tmp_path):
    run = jobs.load(several / "run")
    stored = run.importance()
    run.metrics.pop("importance")  # as for a table that is too wide for the report
    for table in (stored, run.importance(), run.importance(TEST), run.importance(dataframe_from_arrow(spark, TEST))):
        found = dict(zip(*table.to_pydict().values(), strict=True))
        assert list(found)[-1] == "noise" and abs(found.pop("noise")) < 0.03 and min(found.values()) > 0.2
        assert list(found.values()) == sorted(found.values(), reverse=True) and found.keys() == {"age", "shop", "taste"}

    shutil.copytree(several / "run", tmp_path / "run", ignore=shutil.ignore_patterns("data"))
    assert jobs.load(tmp_path / "run").importance() == stored


def test_importance_is_the_rise_in_log_loss_when_a_column_is_shuffled(trained):
    run = jobs.load(trained / "run")
    table = click_table()
    shuffled = changed(table, price=table["price"].take(np.random.default_rng(0).permutation(len(table))))
    before, after = (metrics.log_loss(table["clicked"], run.predict(rows)) for rows in (table, shuffled))
    found = dict(zip(*run.importance(table).to_pydict().values(), strict=True))
    assert found["price"] == pytest.approx(after - before, rel=0.2)
