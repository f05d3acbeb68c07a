"""Sharded tables, on four simulated devices in a process of their own."""

import textwrap

import pytest
from support import run_python

pytestmark = pytest.mark.slow

PRELUDE = """
import jax, numpy as np, optax, zoo
from tensorspan import models
from tensorspan.models._step.row_sharding import RowSharding
models.configure()
ROWS = 60_001
model = zoo.randomized(zoo.build, "fm", ROWS, bags=zoo.BAGS[:1])
adam = models.optimizer("adam", 0.01, clip_norm=0.01)

def trained(devices, batches, optimizer=adam, **options):
    trainer = models.Trainer(model, models.binary_loss, optimizer, devices=jax.devices()[:devices], **options)
    state = trainer.init(model)
    for batch in batches:
        state, _ = trainer.step(state, trainer.prepare(batch))
    return trainer, state

def hashed(devices, batches, **options):
    trainer, state = trained(devices, batches, **options)
    return models.weights_sha256((trainer.collect(state), trainer.predict(state.params, batches[0])))
"""


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Run some code after the prelude. The processes share their compiled programs."""
    environment = {"JAX_NUM_CPU_DEVICES": "4", "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}

    def check(code):
        assert run_python(PRELUDE + textwrap.dedent(code) + "print('checked')", **environment).stdout == "checked\n"

    return check


@pytest.mark.extended
def test_no_skew_of_ids_drops_a_lookup_or_changes_a_bit(check):
    check("""
        rows = np.arange(1, ROWS, dtype=np.uint32)
        of_one_owner = rows[RowSharding(ROWS, 4).owner(rows) == 2][:768].reshape(256, 3).astype(np.int32)
        zipf = zoo.draw(256, ROWS)
        batches = [zipf | {"ids": np.full((256, 3), 5, np.int32)}, zipf, zipf | {"ids": of_one_owner}, zipf]
        alone = hashed(1, batches)
        assert hashed(4, batches, shard_tables=True) == hashed(2, batches, shard_tables=False) == alone

        trainer, state = trained(4, batches[:1], shard_tables=True)
        assert max(trainer._stepper.strategies[0]._capacities.values()) <= 3  # one row for each of a device's two lanes
    """)


@pytest.mark.extended
def test_an_optimizer_that_mixes_rows_and_a_frozen_table_keep_their_bits_when_sharded(check):
    check("""
        batches = [zoo.draw(256, ROWS, seed) for seed in range(2)]
        options = {"optimizer": optax.lamb(0.01), "frozen": ["fields.linear.weight"]}
        assert hashed(4, batches, shard_tables=True, **options) == hashed(1, batches, **options)
    """)


@pytest.mark.extended
def test_each_of_four_devices_holds_a_quarter_of_a_table_and_checkpoints_do_not_show_it(check):
    check("""
        from tensorspan.models._nn import lazy_array
        lazy_array.BLOCK_BYTES = 1  # so that the tables travel in several rounds

        def saved(trainer, state):
            return b"".join(models.to_chunks(trainer.collect(state)))

        batch = zoo.draw(256, ROWS)
        batch["ids"][:4, 0] = 4095, 4096, 16_384, ROWS - 1
        (split, state), (whole, plain) = trained(4, [batch], shard_tables=True), trained(1, [batch])
        large = [leaf for leaf in jax.tree.leaves(state) if leaf.size > 60_000]
        assert len(large) == 6  # two tables, each with Adam's two averages
        for leaf in large:
            assert [len(shard.data) for shard in leaf.addressable_shards] == [15_001] * 4
        data = saved(split, state)
        assert data == saved(whole, plain)
        blocks = [{(name, n): rows for name, n, rows in t._own_blocks(s)} for t, s in [(split, state), (whole, plain)]]
        assert len(blocks[0]) == 6 * 15
        jax.tree.map(np.testing.assert_array_equal, *blocks)

        again = split.step(split.place(models.from_bytes(split.shapes, data)), split.prepare(batch))[0]
        assert saved(split, again) == saved(whole, whole.step(plain, whole.prepare(batch))[0]) != data
    """)
