"""A warm start goes on as its parent did: with its config, by time, and with new classes."""

import datetime
import pickle

import numpy as np
import pyarrow as pa
import pytest
from outcomes import outcome_table

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._tasks.inheritance import inherited_config

pytestmark = pytest.mark.filterwarnings("ignore:this run is no better", "ignore:these rows are unlike")


def days(spark, first, last):
    day = np.repeat(np.arange(first, last), 20)
    rows = np.arange(len(day))
    columns = {"day": day.astype("datetime64[D]"), "x": day, "y": rows % 3, "w": 1.0 + rows % 2}
    return dataframe_from_arrow(spark, pa.table(columns))


@pytest.fixture(scope="module")
def by_time(spark, tmp_path_factory):
    config = {
        "data": {"label": "y", "task": "multiclass", "weight": "w", "drop": ["day"]},
        "split": {"time": "day", "valid": datetime.date(1970, 1, 19), "test": datetime.date(1970, 1, 20)},
        "features": {"x": {"kind": "numeric", "scale": "raw"}},
        "model": {"name": "lr"},
        "optimizer": {"learning_rate": 0.01, "b1": 0.8},
        "train": {"epochs": 1},
    }
    return jobs.train(days(spark, 0, 20), tmp_path_factory.mktemp("by time"), config)


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [(20, 30, [range(20, 28), [28], [29]]), (0, 20, [range(18), [18], [19]]), (20, 22, [[20], [21]])],
    ids=["new rows", "the parent's rows", "two days"],
)
def test_the_newest_rows_are_held_out_and_none_that_the_parent_learned(spark, by_time, tmp_path, first, last, expected):
    jobs.prepare(days(spark, first, last), tmp_path, init_from=by_time)
    sets = [bridge.open(tmp_path / name) for name in ("train", "valid", "test") if (tmp_path / name).exists()]
    assert [set(dataset[:]["numbers"][:, 0]) for dataset in sets] == [set(own) for own in expected]


def test_rows_of_one_time_are_refused_with_the_ways_out(spark, by_time, tmp_path):
    with pytest.raises(jobs.JobError, match=r'no rows can be held out by time.*time = ""'):
        jobs.prepare(days(spark, 20, 21), tmp_path / "refused", init_from=by_time)
    jobs.prepare(days(spark, 20, 21), tmp_path / "out", {"split": {"time": ""}}, init_from=by_time)
    assert sum(len(bridge.open(tmp_path / "out" / name)) for name in ("train", "valid", "test")) == 20


def test_the_config_is_inherited_key_by_key(by_time, on_events):
    changes = {"split": {"valid": "1970-02-01"}, "optimizer": {"b2": 0.9}, "train": {"patience": 7}}
    config = inherited_config(by_time._stored, changes, None)
    assert (config.split.time, config.split.valid, config.split.test) == ("day", "1970-02-01", None)
    assert (config.optimizer.learning_rate, config.optimizer.options["b1"]) == (0.01, 0.8)
    assert (config.train.epochs, config.train.patience, config.train.batch_size) == (1, 7, None)

    parent = jobs.load(on_events / "run")._stored
    config = inherited_config(parent, {"data": {"events": {"repeats": True}}, "optimizer": {"b1": 0.5}}, None)
    assert (config.data.events.length, config.data.events.repeats) == (parent.config.data.events.length, True)
    assert config.optimizer.weight_decay == parent.config.optimizer.weight_decay


def test_only_the_ratios_of_weights_matter(spark, tmp_path):
    """Plain gradient descent would show any change of scale. A light row's wild label doesn't set the label's scale."""
    x = np.arange(400) % 10
    y = np.where(np.arange(400) % 20 == 0, -99999, x + np.random.default_rng(0).normal(size=400))
    config = {"data": {"label": "y", "task": "regression", "weight": "w"}, "model": {"name": "lr"}}
    config |= {"optimizer": {"name": "sgd"}, "train": {"epochs": 3}}
    runs = []
    for scale in (1, 1e30):
        frame = dataframe_from_arrow(
            spark, pa.table({"x": x, "y": y, "w": np.where(y < -9999, 1e-15, 1 + x % 2) * scale})
        )
        runs.append(jobs.train(frame, tmp_path / str(scale), config))
    assert runs[0].metrics["test"]["rmse"] < 1.3
    np.testing.assert_allclose(runs[1].predict({"x": x[:10]}), runs[0].predict({"x": x[:10]}), rtol=1e-4)


def test_a_new_class_is_a_miss_for_the_parent_and_is_learned_by_its_child(spark, several, tmp_path):
    parent = jobs.load(several / "run")
    table = outcome_table(3000, seed=2)
    index = table.column_names.index("size")
    sizes = np.array(table["size"].to_pylist(), object)
    is_new = np.arange(len(sizes)) % 10 < 6
    later = table.set_column(index, "size", pa.array(np.where(is_new, "A", sizes), pa.string()))

    known = parent.evaluate(later.filter(~is_new))["size"]
    found = parent.evaluate(later)["size"]
    weights = np.array(later["w"]) * np.array(later["size"].is_valid())
    assert found["accuracy"] == pytest.approx(known["accuracy"] * weights[~is_new].sum() / weights.sum())
    assert found["rows_of_unknown_classes"] == is_new.sum()
    np.testing.assert_allclose(found["confusion"], known["confusion"])

    with pytest.warns(match="classes that training has not met: 'A'"):
        child = jobs.train(
            dataframe_from_arrow(spark, later), tmp_path / "child", {"train": {"epochs": 3}}, init_from=parent
        )
    assert child.classes["size"] == [*parent.classes["size"], "A"]
    assert child.predict(later)["probability_size"][:, -1].mean() == pytest.approx(0.6, abs=0.1)
    assert child.metrics["parent"]["size"]["accuracy"] < 0.45
    assert child.metrics["parent"]["spend"]["r2"] == pytest.approx(parent.metrics["test"]["spend"]["r2"], abs=0.1)


def test_a_run_that_has_predicted_can_be_pickled(by_time):
    expected = by_time.predict({"x": [3, 4]})["probability"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(by_time)).predict({"x": [3, 4]})["probability"], expected)
