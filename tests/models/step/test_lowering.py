"""Every program of a step, as an accelerator would get it."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from support import run_python

from tensorspan import models
from tensorspan.models._step import search
from tensorspan.models.internal import all_positions_loss, sampled_rows_loss

pytestmark = pytest.mark.slow


def lowered(function, *shapes, **options):
    platforms = ("cuda", "tpu")
    return jax.jit(lambda *x: traced(function, x, options)).trace(*shapes).lower(lowering_platforms=platforms).as_text()


def traced(function, arguments, options):
    """Without the CPU's compiler options, which only an outermost `jit` may have."""
    plain = function.__wrapped__ if isinstance(function, jax.stages.Wrapped) else function
    return plain(*arguments, **options)


def serial_scatters(text):
    """Those that a deterministic GPU would run as a loop, with a round for each index."""
    return [line for line in text.splitlines() if '"stablehlo.scatter"' in line and "unique_indices = true" not in line]


def lowered_step(name, **options):
    bags = zoo.BAGS if name == "din" else zoo.BAGS[:1]  # All models pool their bags with the same code.
    model = zoo.randomized(zoo.build, name, bags=bags, encoded=True, dropout=0.1, batch_norm=True)
    return lowered_on(model, zoo.loss_of(name), zoo.draw(), **options)


def lowered_on(model, loss, batch, **options):
    trainer = models.Trainer(model, loss, models.optimizer("adam", 0.1, clip_norm=1), **options)
    trainer._devices.are_cpus = False  # so that the devices find the touched rows too
    state = trainer.place(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.shapes))
    with zoo.programs_run(trainer, only_trace=jax.device_count() == 1) as calls:
        trainer.step(state, trainer.prepare(batch))
    return "\n".join(lowered(function, *shapes, **keywords) for function, shapes, keywords in calls)


def test_the_check_finds_the_gradient_of_a_plain_lookup():
    gradient = jax.grad(lambda table, ids: table[ids].sum())
    assert serial_scatters(lowered(gradient, jnp.ones((5, 2)), jnp.zeros(3, int)))


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_step_lowers_for_cuda_and_tpu_without_a_serial_scatter(name):
    in_bfloat16 = zoo.NAMES.index(name) % 2 == 1
    updates = "dense" if name in ("fm", "din") else "sparse"
    text = lowered_step(name, embedding_updates=updates, precision="bfloat16" if in_bfloat16 else "float32")
    assert "stablehlo.sort" in text and "stablehlo.scatter" in text and not serial_scatters(text)
    assert not re.search("custom_call @(?!Sharding)", text)
    assert ("bf16" in text) == in_bfloat16


def test_so_do_the_steps_with_sampled_negatives_and_the_search():
    ones = np.ones((32, 9), np.int32)
    histories = {"ids": ones[:, :1], "history": ones[:, :0], "_item": ones[:, 0], "_sequences": ones[:, 0]}
    histories |= {"_expected": ones[:, 0] / 2, "label": ones[:, 0] / 1}
    rows = zoo.draw() | {"_item": ones[:, 0], "_expected": ones[:, 0] / 2}
    best = jnp.zeros((search.BLOCK_USERS, 3), int), jnp.zeros((search.BLOCK_USERS, 3))
    for text in (
        lowered_on(zoo.randomized(zoo.sasrec), functools.partial(all_positions_loss, 3, 1, 2, True), histories),
        lowered_on(zoo.randomized(zoo.build, "two_tower", bags=[]), functools.partial(sampled_rows_loss, 2), rows),
        lowered(
            search._merge_top_k,
            best,
            jnp.zeros((search.BLOCK_USERS, 4)),
            jnp.zeros((4, 256)),
            jnp.zeros(8, int),
            0,
            200,
        ),
    ):
        assert "stablehlo.scatter" in text and not serial_scatters(text)


@pytest.mark.extended
def test_so_does_a_step_on_several_devices():
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parent)!r})
        from test_lowering import lowered_step, serial_scatters
        for options in [dict(embedding_updates="sparse", shard_tables=True), dict(embedding_updates="dense")]:
            print(len(serial_scatters(lowered_step("lr", **options))))
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="2").stdout.split() == ["0", "0"]
