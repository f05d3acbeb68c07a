"""They need JAX with a GPU, and neither Spark nor anything else of the test extra but pytest.

TENSORSPAN_TEST_DEVICE=tpu runs them on a TPU, and =cpu checks the tests themselves.
"""

import os

import jax
import numpy as np
import pytest
import zoo
from support import run_python

from tensorspan import models

pytestmark = pytest.mark.gpu
KIND = os.environ.get("TENSORSPAN_TEST_DEVICE", "gpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for a second process


@pytest.fixture(scope="module")
def devices():
    try:
        found = jax.devices(KIND)
    except RuntimeError:
        pytest.skip(f"JAX finds no {KIND}")
    return found[: min(1 << len(found).bit_length() - 1, 8)]


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_step_agrees_with_the_cpus(devices, name):
    model, batch = zoo.build(name, batch_norm=True), zoo.draw(256)

    def step(devices, **options):
        trainer = models.Trainer(model, zoo.loss_of(name), models.optimizer("sgd", 0.1), devices=devices, **options)
        state, _ = trainer.step(trainer.init(model), trainer.prepare(batch))
        assert state.step.devices() == set(devices)
        return trainer.collect(state).to_vector()

    expected = step(jax.devices("cpu")[:1])
    np.testing.assert_allclose(step(devices, embedding_updates="sparse"), expected, rtol=1e-3, atol=1e-5)
    rounding = np.abs(step(devices, precision="bfloat16") - expected).mean()
    assert rounding < 1e-3 and (rounding > 0 or name in ("lr", "fm"))  # those two have no dense layer


@pytest.mark.parametrize("name", zoo.NAMES)
def test_another_process_and_all_devices_give_the_same_bits(devices, name):
    code = f"import jax, zoo; print(zoo.trained_hash({name!r}, size=4096, devices=jax.devices({KIND!r})[:1]))"
    expected = run_python(code, PJRT_NPROC="8").stdout.strip()
    assert zoo.trained_hash(name, size=4096, devices=devices, shard_tables=True) == expected


def test_the_kernels_are_the_deterministic_ones(devices):
    from tensorspan.models._step.runtime import compiler_options

    assert compiler_options(devices[0]).get("xla_gpu_deterministic_ops", False) == (KIND == "gpu")
