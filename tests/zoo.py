"""Every built-in model, small, with every kind of field, and synthetic batches for them. It needs no Spark."""

import contextlib

import equinox as eqx
import jax
import numpy as np

from tensorspan import models
from tensorspan.models.internal import with_logit_l2

NAMES = ["lr", "fm", "wide_deep", "deepfm", "dcnv2", "xdeepfm", "finalmlp", "din", "mmoe", "two_tower", "tabm"]
BAGS = [
    models.Bag("tags", "sqrtn", weights="shares", table=("tags", 30, 3)),
    models.Bag("history", "attention", candidate=1),
    models.Bag("clicks", "bigru"),
]


def build(name, rows=40, bags=BAGS, hidden=(8, 4), dim=4, outputs=None, encoded=False, **deep):
    of_numbers = {"projected": [(0, 2)], "piecewise": [(1, 4)]} if encoded else {}
    spec = models.FieldSpec(rows, 3, 2, bags=bags, dim=dim, scale=0.3, outputs=outputs, **of_numbers)
    key = jax.random.key(0)
    deep |= {"hidden": hidden, "key": key}
    user, item = models.Side([0], [1]), models.Side([2], [0])
    return {
        "lr": lambda: models.LR(spec, key=key),
        "fm": lambda: models.FM(spec, key=key),
        "wide_deep": lambda: models.WideDeep(spec, **deep),
        "deepfm": lambda: models.DeepFM(spec, **deep),
        "dcnv2": lambda: models.DCNv2(spec, cross_layers=2, **deep),
        "xdeepfm": lambda: models.XDeepFM(spec, cin=(3, 2), **deep),
        "finalmlp": lambda: models.FinalMLP(spec, user=user, second_hidden=(6,), gate_hidden=(5,), heads=2, **deep),
        "din": lambda: models.DIN(spec, **deep),
        "mmoe": lambda: models.MMoE(spec, experts=2, tower_hidden=(3,), **deep),
        "two_tower": lambda: models.TwoTower(spec, item=item, temperature=0.5, **deep),
        "tabm": lambda: models.TabM(spec, members=3, **{k: x for k, x in deep.items() if k != "batch_norm"}),
    }[name]()


def sasrec():
    spec = models.FieldSpec(12, 1, bags=[models.Bag("history")], dim=8, scale=0.3)
    return models.SASRec(spec, key=jax.random.key(0), blocks=2, heads=2, dropout=0.1, decays=[0.5, 1])


def randomized(build, *arguments, **options):
    """Build a model with normal weights from NumPy. JAX's initializers would cost a compilation for each shape."""
    rng = np.random.default_rng(1)
    shapes = eqx.filter_eval_shape(build, *arguments, **options)
    values = {name: rng.normal(0, 0.5, array.shape) for name, array in models.parameters(shapes).items()}
    values |= {name: abs(x) + 1 for name, x in values.items() if "variance" in name}
    return models.with_parameters(shapes, {name: np.float32(x) for name, x in values.items()})


def check_gradient(function, *arguments):
    """Compare the gradient with a finite difference in a random direction, in float64, and return the outputs."""

    def total(arguments):
        outputs = function(*arguments)
        return sum(jax.numpy.sin(leaf).sum() for leaf in jax.tree.leaves(outputs)), outputs

    rng = np.random.default_rng(0)
    point = jax.tree.map(lambda x: np.asarray(x, np.float64), arguments)
    step = jax.tree.map(lambda x: 1e-6 * rng.standard_normal(x.shape), point)
    with jax.enable_x64():
        program = jax.jit(jax.value_and_grad(total, has_aux=True))
        (_, outputs), gradient = jax.device_get(program(point))
        after, before = (float(program(jax.tree.map(move, point, step))[0][0]) for move in (np.add, np.subtract))
    predicted = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, step)))
    np.testing.assert_allclose(predicted, (after - before) / 2, rtol=1e-5)
    return outputs


def loss_of(name):
    if name == "tabm":
        return models.mean_over_members(with_logit_l2(models.binary_loss, 0.01))
    return models.in_batch_loss if name == "two_tower" else models.binary_loss


def draw(size=32, rows=40, seed=0):
    rng = np.random.default_rng(seed)

    def ids(high, width):
        return (1 + rng.zipf(1.3, (size, width)) % (high - 1)).astype(np.int32)

    def padded(high, width):
        return ids(high, width) * (np.arange(width) < rng.integers(0, width + 1, (size, 1)))

    return {
        "ids": ids(rows, 3),
        "numbers": rng.standard_normal((size, 2), np.float32),
        "tags": padded(30, 3),
        "shares": rng.random((size, 3), np.float32) + 0.1,
        "history": padded(rows, 5),
        "clicks": padded(rows, 4),
        "label": np.float32(rng.random(size) < 0.5),
    }


def trained_hash(name, steps=3, size=512, **options):
    """Hash the whole state and the predictions, after steps that use all that could change the order of a sum."""
    model = build(name, 3001, hidden=(96, 32), dim=8, encoded=True, dropout=0.1, batch_norm=True)
    optimizer = models.optimizer("adam", 0.01, clip_norm=0.1)
    trainer = models.Trainer(model, loss_of(name), optimizer, **{"embedding_updates": "sparse"} | options)
    state = trainer.init(model)
    for seed in range(steps):
        batch = draw(size, 3001, seed) | {"_valid": np.arange(size) < size - 70 * seed}
        state, _ = trainer.step(state, trainer.prepare(batch))
    return models.weights_sha256((trainer.collect(state), trainer.predict(state.params, batch)))


@contextlib.contextmanager
def programs_run(trainer, only_trace=False):
    """Record each program that the trainer runs on its devices, with the shapes of one device's arguments.

    With `only_trace`, for a single device, nothing is compiled, and each program gives zeros.
    """
    devices = trainer._devices
    calls = []

    def of_one_device(array):
        part = array if isinstance(array, np.ndarray) else array.addressable_data(0)
        return jax.ShapeDtypeStruct(part.shape, part.dtype)

    def run(program, out_sharding, *arguments, **options):
        calls.append((program, jax.tree.map(of_one_device, arguments), options))
        if only_trace:
            shapes = program.eval_shape(*arguments, **options)
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return type(devices).run(devices, program, out_sharding, *arguments, **options)

    devices.run = run
    yield calls
    del devices.run
