"""A new task, target, metric, model, feature kind or optimizer is a class or a function, and an entry in one table."""

import sys
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tensorspan import jobs, models
from tensorspan.bridge._arrow.ragged import Ragged
from tensorspan.bridge._convert.layout import Column
from tensorspan.bridge.features._kinds.base import Feature, numbers_of
from tensorspan.bridge.features._registry import KINDS
from tensorspan.jobs._assembly.architectures import ARCHITECTURES, EMBEDDED, Architecture
from tensorspan.jobs._assembly.metrics.metric import MeanMetric
from tensorspan.jobs._assembly.targets.target import Target
from tensorspan.jobs._assembly.targets.tasks import TASKS
from tensorspan.jobs._tasks import registry
from tensorspan.jobs._tasks.tabular import TabularTask
from tensorspan.models._architectures.body import Body
from tensorspan.models._architectures.fields import Fields, concat_features
from tensorspan.models._optim.rules import RULES, Rule


class Hits(MeanMetric):
    best = "highest"

    def per_row(self, rows):
        return rows["prediction"] == rows["label"]


class Quarter(Target):
    """A label from 0 to 3, predicted as the likeliest."""

    meaning = "quarter"
    metric_table: ClassVar = {"accuracy": Hits}
    default_monitor = "accuracy"
    outputs = 4
    label_dtype = "int32"

    @classmethod
    def check_labels(cls, labels, data, console, known):
        return None

    def values(self, outputs, xp=np):
        return xp.argmax(outputs, axis=1)

    def loss(self):
        return lambda model, batch, key: optax.softmax_cross_entropy_with_integer_labels(
            model(batch, key=key), batch["label"]
        )


class Plain(Body):
    layer: models.MLP

    def __init__(self, spec, *, key):
        self.fields = Fields(spec, key=key, linear=False)
        self.layer = models.MLP(spec.width, [], self.fields.head.width, key=key)

    def __call__(self, batch, *, key=None):
        return self.fields.head.shaped(self.layer(concat_features(self.fields.vectors(batch), batch["numbers"])))


@dataclass(frozen=True, kw_only=True)
class Cyclic(Feature):
    period: float

    def _output_columns(self, name, encoder):
        return [Column(name, "float32", (2,))]

    def _encode(self, name, encoder, arrays, start):
        angle = 2 * np.pi * numbers_of(arrays[0]) / self.period
        return {name: Ragged(np.stack([np.sin(angle), np.cos(angle)], axis=1).astype(np.float32))}

    def _describe(self, name, encoder):
        return "cyclic"


def by_sign(learning_rate, floor=0.0):
    def update(gradients, params):
        return jax.tree.map(lambda g: -learning_rate * jnp.sign(g) * (abs(g) > floor), gradients)

    return optax.stateless(update)


@pytest.fixture
def added(monkeypatch):
    monkeypatch.setitem(TASKS, "quarter", Quarter)
    monkeypatch.setitem(ARCHITECTURES, "plain", Architecture("Plain", EMBEDDED))
    monkeypatch.setitem(sys.modules, "tensorspan.models._architectures.plain", sys.modules[__name__])  # its file
    monkeypatch.setitem(KINDS, "cyclic", Cyclic)
    monkeypatch.setitem(RULES, "sign", Rule(by_sign, default_rate=0.05))

    from pyspark import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as the bridge does with its own files
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_a_job_takes_all_four_from_the_config_to_the_report_and_the_export(added, spark, tmp_path):
    frame = spark.sql("SELECT id + 0.5 AS hour, id % 24 DIV 6 AS quarter FROM range(1500)")
    config = {
        "data": {"label": "quarter", "task": "quarter"},
        "features": {"hour": {"kind": "cyclic", "period": 24}},
        "model": {"name": "plain"},
        "optimizer": {"name": "sign", "floor": 1e-9},
        "train": {"epochs": 3},
    }
    assert jobs.train(frame, tmp_path / "run", config).metrics["test"]["accuracy"] > 0.9
    run = jobs.load(tmp_path / "run")
    assert run.predict({"hour": [3, 9, 15, 21, 27]}).tolist() == [0, 1, 2, 3, 0]
    assert "Validation accuracy" in (tmp_path / "run" / "report.html").read_text()
    run.export(tmp_path / "served")
    assert '"meaning": "quarter"' in (tmp_path / "served" / "schema.json").read_text()


class Oddity(Target):
    """Tell real rows from odd ones, which are made by negating the first standardized number of every second row."""

    meaning = "oddity"
    metric_table: ClassVar = {"accuracy": Hits}
    default_monitor = "accuracy"
    needs_label = False

    def values(self, outputs, xp=np):
        return (outputs > 0).astype("float32")

    def loss(self):
        return models.binary_loss

    def batch(self, stored):
        return super().batch(self._half_odd(stored))

    def observe(self, forward, stored):
        return super().observe(forward, self._half_odd(stored))

    def _half_odd(self, stored):
        is_odd = np.arange(len(stored["numbers"])) % 2 == 1
        numbers = stored["numbers"].copy()
        numbers[is_odd, 0] *= -1
        return stored | {"numbers": numbers, "label": is_odd.astype("float32")}


class OutlierTask(TabularTask):
    """Find rows that are unlike those of training, with no label. A refit takes two epochs."""

    target_class = Oddity

    @classmethod
    def applies_to(cls, config):
        return config.data.task == "outliers"

    def refit_epochs(self, prepared, best_epoch, steps_per_epoch):
        return 2


def test_a_new_kind_of_job_is_prepared_trained_refitted_and_served(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "TASK_CLASSES", [OutlierTask, *registry.TASK_CLASSES])
    frame = spark.sql("SELECT id / 10 AS metres, id / 3 AS feet FROM range(1000)")
    config = {
        "data": {"task": "outliers"},
        "features": {"metres": {"kind": "numeric"}, "feet": {"kind": "numeric"}},
        "model": {"hidden": [16]},
        "optimizer": {"learning_rate": 0.03},
        "train": {"epochs": 3, "refit": True},
    }
    metrics = jobs.train(frame, tmp_path, config).metrics
    assert metrics["test"]["accuracy"] > 0.85 and metrics["refit"]["epochs"] == 2
    rows = {"metres": [9, 90, 9, 90], "feet": [30, 300, 300, 30]}
    assert jobs.load(tmp_path).predict(rows).tolist() == [0, 0, 1, 1]
