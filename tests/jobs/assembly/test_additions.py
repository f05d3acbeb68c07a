"""A new target, model, feature kind or optimizer is a class or a function, and an entry in one table."""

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
