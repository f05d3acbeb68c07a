"""The same bits from other cores, threads, devices and shardings, each in a process of its own."""

import sys

import pytest
import zoo
from support import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
@pytest.mark.slow
def test_same_bits_on_any_cores_threads_and_devices():
    code = """
        import jax, numpy as np, optax
        from tensorspan import models
        models.configure()
        model = models.DeepFM(models.FieldSpec(60_000, 26, 13), key=jax.random.key(0), hidden=[400] * 3, dropout=0.1)
        optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-3))
        for count in sorted({jax.device_count(), min(2, jax.device_count())}):
            trainer = models.Trainer(model, models.binary_loss, optimizer, devices=jax.devices()[:count])
            state, rng = trainer.init(model), np.random.default_rng(0)
            for _ in range(2):
                batch = dict(ids=rng.zipf(1.2, (4096, 26)) % 60_000, label=np.float32(rng.random(4096) < 0.3),
                             numbers=rng.standard_normal((4096, 13), np.float32))
                state, _ = trainer.step(state, trainer.prepare(batch))
            print(models.weights_sha256((state, trainer.predict(state.params, batch))))
    """
    one_core = run_python(code, "taskset", "-c", "0")
    many_threads = run_python(code, PJRT_NPROC="48", JAX_NUM_CPU_DEVICES="8")
    hashes = (one_core.stdout + many_threads.stdout).split()
    assert len(hashes) == 3 and len(set(hashes)) == 1


def test_a_caller_too_late_to_size_the_pool_is_told():
    code = "import jax.numpy as jnp; jnp.zeros(1); from tensorspan import models; models.configure()"
    assert "Set PJRT_NPROC=8" in run_python(code, PJRT_NPROC="2").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
@pytest.mark.slow
@pytest.mark.extended
def test_every_model_has_the_same_bits_on_one_core_and_on_two_devices_with_sharded_tables():
    code = """
        import zoo
        from tensorspan import models
        models.configure()
        for name in zoo.NAMES:
            print(name, zoo.trained_hash(name, steps=2, shard_tables=True))
    """
    one, two = run_python(code, "taskset", "-c", "0"), run_python(code, JAX_NUM_CPU_DEVICES="2", PJRT_NPROC="32")
    assert one.stdout.splitlines() == two.stdout.splitlines() and len(set(one.stdout.split())) == 2 * len(zoo.NAMES)
