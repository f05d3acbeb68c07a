"""A job chooses its model by the table's size, unless the config speaks of one."""

import numpy as np
import pytest

from tensorspan import jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.prepared import open_prepared
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._config import settings
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._tasks.defaults import with_chosen_model

LABEL = {"data": {"label": "y"}}


def sales(spark, rows=3000):
    columns = "pmod(hash(id), 200) AS shop_id, string(id % 3) AS kind, id % 10 AS size, sqrt(id) AS price"
    frame = spark.sql(f"SELECT id, {columns} FROM range({rows})")
    return frame.selectExpr("*", "pmod(hash(id, 1), 100) < 10 + shop_id % 2 * 50 + size * 3 AS y").drop("id")


@pytest.fixture(scope="module")
def prepared(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    jobs.prepare(sales(spark), folder, LABEL)
    return folder


def chosen(folder, given):
    return with_chosen_model(read_config(LABEL, given), open_prepared(folder_at(folder)), Console(False))


def test_a_small_table_trains_tabm_and_the_choice_is_printed_stored_and_resumed(prepared, tmp_path, capsys):
    config = {"train": {"epochs": 4}}
    run = jobs.train(prepared, tmp_path / "run", config, progress=True)
    assert " rows of 4 columns: tabm with 8 members, up to 4 epochs, patience 16" in capsys.readouterr().out
    assert run.config["model"]["name"] == "tabm" and run.config["optimizer"]["average"]
    assert run.config["model"]["ignore"] == ["price.bucket", "shop_id", "size.value"]
    assert run.metrics["test"]["auc"] > 0.72  # The shop's label mean has most of the signal.

    def fail_after_two(epoch):
        return 1 / (epoch["epoch"] - 2) > 9

    with pytest.raises(ZeroDivisionError):
        jobs.train(prepared, tmp_path / "broken", config, callbacks=[fail_after_two])
    with pytest.raises(jobs.JobError, match="name was 'tabm', and is now 'deepfm'"):
        jobs.train(prepared, tmp_path / "broken", config | {"model": {"name": "deepfm"}}, resume=True)
    resumed = jobs.train(prepared, tmp_path / "broken", config, resume=True)
    repeated = jobs.train(prepared, tmp_path / "again", run.config)
    assert resumed.metrics["weights_sha256"] == repeated.metrics["weights_sha256"] == run.metrics["weights_sha256"]


@pytest.mark.parametrize(
    "given", [{"model": {"name": "deepfm"}}, {"model": {"dropout": 0.2}}, {"optimizer": {"frozen": ["deep"]}}]
)
def test_a_config_that_speaks_of_deepfm_keeps_it_and_its_defaults(prepared, given):
    assert chosen(prepared, given).tables == read_config(LABEL, given).tables


def test_each_given_key_overrides_one_default_of_tabm(prepared):
    config = chosen(prepared, {"model": {"name": "tabm", "members": 64}, "optimizer": {"learning_rate": 0.5}})
    assert (config.model.members, config.model.hidden) == (64, (192, 192))
    assert (config.optimizer.learning_rate, config.optimizer.weight_decay) == (0.5, 0.15)
    assert config.train.epochs < chosen(prepared, {}).train.epochs
    assert chosen(prepared, {"optimizer": {"name": "ftrl"}}).optimizer.weight_decay == 0


def test_a_larger_table_gets_deepfm_and_no_further_features(spark, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "SMALL_TABLE_ROWS", 2000)
    jobs.prepare(sales(spark), tmp_path, LABEL)
    assert chosen(tmp_path, {}).tables == read_config(LABEL).tables
    small, large = (open_prepared(folder_at(folder)).transform.features for folder in (prepared, tmp_path))
    assert small.keys() - large.keys() == {"shop_id.mean", "size.piecewise"}


def test_ids_are_embedded_if_they_are_common_or_if_their_label_means_are_empty(spark, tmp_path):
    jobs.prepare(sales(spark, 8000), tmp_path / "common", LABEL)
    two_days = sales(spark).selectExpr("*", "int(price > 50) AS day")
    jobs.prepare(two_days, tmp_path / "one day", LABEL | {"split": {"time": "day", "valid": 1}})
    for name in ("common", "one day"):
        assert chosen(tmp_path / name, {}).model.ignore == ("price.bucket", "size.value")


def test_probabilities_of_a_rare_class_stay_calibrated(spark, tmp_path):
    """A penalty on the logits themselves would predict several times too many."""
    columns = "id % 10 AS size, sqrt(id) AS price, pmod(hash(id), 1000) < id % 10 AS y"
    frame = spark.sql(f"SELECT {columns} FROM range(40000)")
    run = jobs.train(frame, tmp_path, LABEL | {"train": {"epochs": 3}})
    rows = frame.toPandas()
    assert np.mean(run.predict(rows)) == pytest.approx(rows["y"].mean(), rel=0.2)
