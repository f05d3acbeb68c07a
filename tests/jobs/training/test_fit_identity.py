"""`fit(resume=True)` goes on only with the job that wrote the checkpoints."""

import functools
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pytest
from support import run_python

from tensorspan import bridge, jobs, models
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.checkpoint_files import read_description, saved_steps


class Line(eqx.Module):
    slope: jax.Array
    bias: jax.Array
    power: int = eqx.field(static=True, default=1)

    def __call__(self, batch):
        return self.slope * batch["x"] ** self.power + self.bias


def line(slope=0.0, power=1):
    return Line(jnp.float32(slope), jnp.float32(0), power)


def squared_error(class_weights=(1, 2), gradient_scale=1.0):
    """One number lies in an array inside an inner `jit`, and the other only in the backward pass."""
    weights = np.float32(class_weights)
    weigh = jax.jit(lambda x: jnp.asarray(weights)[(x > 0).astype(int)])
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * gradient_scale,))
    return lambda model, batch, key: weigh(batch["x"]) * (scaled(model(batch)) - batch["label"]) ** 2


def adam(rate=0.1, decay_from=1000, **options):
    return models.optimizer("adam", optax.piecewise_constant_schedule(rate, {decay_from: 0.1}), **options)


def error(labels, outputs, power=2):
    return np.mean(np.abs(labels - outputs) ** power)


def fit(folder, **changes):
    dataset = bridge.open(folder / "rows")
    usual = {"model": line(), "loss": squared_error(), "optimizer": adam(), "dataset": dataset, "valid": dataset}
    usual |= {"metrics": {"error": error}, "monitor": "error", "mode": "min", "epochs": 2, "lanes": 1}
    return jobs.fit(**usual | changes, out=folder / "out", resume=True)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder of a job that a callback stopped after the first of two epochs."""
    folder = tmp_path_factory.mktemp("stopped")
    x = np.linspace(-1, 1, 64, dtype=np.float32)
    bridge.materialize(pa.table({"x": x, "label": 3 * x}), folder / "rows")
    fit(folder, callbacks=[lambda epoch: True])
    return folder


CHANGES = {
    "loss": (lambda: {"loss": lambda model, batch, key: abs(model(batch) - batch["label"])}, "the loss"),
    "array in the loss": (lambda: {"loss": squared_error(class_weights=(1, 3))}, "the loss"),
    "gradient": (lambda: {"loss": squared_error(gradient_scale=-1.0)}, "the loss"),
    "static field": (lambda: {"model": line(power=3)}, "the model's code"),
    "frozen": (lambda: {"frozen": ["bias"]}, "frozen"),
    "shared": (lambda: {"shared": {"bias": "slope"}}, "shared"),
    "first weights": (lambda: {"model": line(slope=1)}, "the first weights"),
    "rate": (lambda: {"optimizer": adam(rate=0.1000001)}, "the optimizer"),
    "schedule": (lambda: {"optimizer": adam(decay_from=2000)}, "the optimizer"),
    "option": (lambda: {"optimizer": adam(b2=0.9)}, "the optimizer"),
    "clipping": (lambda: {"optimizer": adam(clip_norm=100)}, "the optimizer"),
    "metric": (lambda: {"metrics": {"error": functools.partial(error, power=1)}}, "the best epoch"),
    "forward": (lambda: {"forward": lambda model, batch: -model(batch)}, "the best epoch"),
    "label": (lambda: {"label": "x"}, "the best epoch"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_job_is_refused(stopped, name):
    changes, cause = CHANGES[name]
    with pytest.raises(jobs.JobError, match=f"can't be resumed as this job: .*{cause}"):
        fit(stopped, **changes())


def test_the_same_code_resumes_in_a_new_process(stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "copy")
    code = f"""
        import pathlib, runpy
        fit = runpy.run_path({__file__!r})["fit"]
        fit(pathlib.Path({str(folder)!r}), progress=True, checkpoint_seconds=5)
    """
    done = run_python(code)
    assert "resuming after step 2" in done.stdout and "epoch 2/2" in done.stdout and "warning" not in done.stderr


def test_after_an_upgrade_that_changes_the_traces_a_job_resumes_and_says_what_it_could_not_check(stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "copy")
    out = folder_at(folder / "out")
    (steps,) = saved_steps(out)
    description = read_description(out, steps)
    description["identity"]["the versions that traced the code"]["jax"] = "0.1"
    description["identity"]["the hash of the optimizer and its rate"] = "0"
    out.write_json(f"step-{steps:012}.json", description)
    with pytest.raises(jobs.JobError, match="seed was 0"):
        fit(folder, seed=1)
    with pytest.warns(UserWarning, match="can't check that the loss and the optimizer are the same"):
        assert len(fit(folder).history) == 2
