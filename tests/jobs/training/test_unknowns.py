"""Values that training never saw, and warm starts that meet them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from outcomes import SMALL, outcome_table

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._artifacts.records import FeatureCoverage
from tensorspan.jobs._artifacts.run import flat_scores
from tensorspan.jobs._assembly.inputs import Inputs
from tensorspan.jobs._training.id_dropout import IdDropout


def test_ids_are_dropped_out_up_to_the_share_and_alike_on_any_number_of_workers(trained):
    inputs = Inputs(jobs.load(trained / "run").transform)
    column = inputs.fields.index("city")
    batch = {"ids": np.full((64, len(inputs.fields)), 9999), "bag0": np.full((64, 2), 9999), "bag1": np.zeros((64, 1))}

    def dropped(step, workers):
        parts = [{key: np.split(array, workers)[rank] for key, array in batch.items()} for rank in range(workers)]
        coverage = {"city": FeatureCoverage(missing=0.2, unseen=0.04)}
        return np.concatenate(
            [IdDropout(inputs, coverage, 0.1, 3, rank).apply(part, step)["ids"] for rank, part in enumerate(parts)]
        )

    cities = np.array([dropped(step, 1)[:, column] for step in range(200)]) - inputs.starts["city"]
    assert (cities == 2).mean() == pytest.approx(0.06, abs=0.005) and not (cities == 1).any()
    assert (cities == 2).any(axis=0).all() and (batch["ids"] == 9999).all()
    np.testing.assert_array_equal(dropped(5, 1), dropped(5, 4))


def test_a_new_user_is_predicted_to_be_like_the_average_one(spark, tmp_path):
    """The bias is frozen, so the users' own weights have to move away from where the unseen one began."""
    rng = np.random.default_rng(0)
    table = pa.table({"user_id": rng.integers(20, size=8000), "y": rng.random(8000) < 0.85})
    optimizer = {"learning_rate": 0.03, "frozen": ["bias"]}
    config = {
        "data": {"label": "y"},
        "model": {"name": "lr"},
        "optimizer": optimizer,
        "train": {"patience": 0, "epochs": 5},
    }
    run = jobs.train(dataframe_from_arrow(spark, table), tmp_path / "run", config)
    assert run.predict({"user_id": [99, None]}) == pytest.approx([0.85, 0.85], abs=0.1)
    without = jobs.train(tmp_path / "run" / "data", tmp_path / "without", {"train": {"unknown_share": 0}})
    assert without.predict({"user_id": [99, None]}).tolist() == [0.5, 0.5]


def test_a_warm_start_scores_its_parent_on_its_own_test_rows_and_points_out_new_values(several, tmp_path, capsys):
    def renamed(table, name):
        shops = pa.array([shop.upper() for shop in table["shop"].to_pylist()])
        pyarrow.parquet.write_table(table.set_column(0, "shop", shops), tmp_path / name)
        return tmp_path / name

    config = {"data": {"test": renamed(outcome_table(500, 3), "test.parquet")}, "train": {"epochs": 2}}
    source = renamed(outcome_table(seed=2), "new.parquet")
    run = jobs.train(source, tmp_path / "run", config, init_from=several / "run", progress=True)
    printed = capsys.readouterr()
    assert "100% of the values of 'shop' are unseen" in printed.err and "better than its parent" in printed.out
    with pytest.warns(match="'shop' are unseen"):
        expected = jobs.load(several / "run").evaluate(pyarrow.parquet.read_table(tmp_path / "test.parquet"))
    assert flat_scores(run.metrics["parent"]) == pytest.approx(flat_scores(expected), rel=1e-5)
    assert (
        run.metrics["better_than_parent"]
        and run.metrics["test"]["size"]["accuracy"] > 0.8 > expected["size"]["accuracy"]
    )
    assert "its parent, on those rows" in (tmp_path / "run" / "report.html").read_text()


def test_a_warm_start_that_does_harm_says_so(several, tmp_path):
    config = SMALL | {"optimizer": {"learning_rate": 0.5}, "train": {"epochs": 1}}
    with pytest.warns(match="no better than its parent"):
        run = jobs.train(several / "run" / "data", tmp_path, config, init_from=several / "run")
    assert run.metrics["parent"] == jobs.load(several / "run").metrics["test"] and not run.metrics["better_than_parent"]
