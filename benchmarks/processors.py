"""Which operations give other bits on other x86-64 processors, and what `portable` costs.

    python benchmarks/processors.py cost
    python benchmarks/processors.py operations
    python benchmarks/processors.py models deepfm din    # from tests/zoo.py; each takes many minutes

The last two need qemu-user, which stands in for two processors with AVX2, and one with AVX-512 to run on.
Each cell has the start of a result's hash on each of the three.
"""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from _deepfm import STEPS, draw, stepper
from _report import table

from tensorspan import models
from tensorspan.models._step.fixed_matmul import with_fixed_matmuls
from tensorspan.models._step.runtime import compiler_options

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # which has the zoo

PROCESSORS = {
    "this one": [],
    "Haswell": ["qemu-x86_64", "-cpu", "Haswell"],
    "EPYC Milan, with a first cache of 64 KiB": ["qemu-x86_64", "-cpu", "EPYC-Milan,legacy-cache=on"],
}
TABLE_ROWS = 1_000_000
ROUNDS = 20


def of_operations(portable: bool) -> dict[str, str]:
    rng = np.random.default_rng(0)
    x, w, tall = (rng.integers(1, 1 << 20, shape).astype("f4") / 777 for shape in [(128, 429), (429, 400), (2048, 64)])
    operations = {
        "matrix product": (jnp.matmul, x, w),
        "the same, 2,048 terms": (jnp.matmul, tall.T.copy(), tall),
        "the same, transposed": (lambda a: a.T @ a, tall),
        "the same, batched": (lambda a: jnp.einsum("bij,bkj->bik", a, a), tall.reshape(64, 32, 64)),
        "matrix times vector": (jnp.matmul, x, w[:, :1].copy()),
        "vector times matrix": (jnp.matmul, x[0], w),
        "sums": (lambda a: (a.sum(0), a.sum(1), a.sum(), (a[:, :16] ** 2).sum(1), (a[:, :26] ** 2).sum(1)), x),
        "exp, log1p, tanh, sqrt, division": (lambda a: jnp.tanh(jnp.log1p(jnp.exp(-a / 99))) / jnp.sqrt(a), x),
        "rsqrt": (jax.lax.rsqrt, x),
        "normal draws": (lambda seed: jax.random.normal(jax.random.key(seed), (4096,)), 0),
    }
    found = {}
    for name, (function, *arguments) in operations.items():
        in_step = functools.partial(with_fixed_matmuls, function) if portable else function
        program = jax.jit(in_step, compiler_options=compiler_options(jax.devices()[0]))
        data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(program(*arguments)))
        found[name] = hashlib.sha256(data).hexdigest()[:4]
    return found


def of_models(names: list[str]) -> dict[str, str]:
    import zoo

    return {name: zoo.trained_hash(name, steps=2, size=1024, lanes=2)[:8] for name in names}


def hashes(setting: str, *names: str) -> dict[str, str]:
    models.configure(portable=setting == "portable")
    return of_models(list(names)) if names else of_operations(setting == "portable")


def compare(settings: list[str], names: list[str]) -> None:
    def on(prefix: list[str], setting: str) -> dict[str, str]:
        command = [*prefix, sys.executable, __file__, "hashes", setting, *names]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    columns = [[on(prefix, setting) for prefix in PROCESSORS.values()] for setting in settings]
    cells = [[name, *(" ".join(found[name] for found in column) for column in columns)] for name in columns[0][0]]
    table(["; ".join(PROCESSORS), *settings], cells)


own_stepper = functools.cache(stepper)


def milliseconds(portable: bool) -> float:
    models.configure(portable=portable)
    run = own_stepper(TABLE_ROWS)
    batches = draw(TABLE_ROWS, np.random.default_rng(0))
    start = time.perf_counter()
    run(batches)
    return (time.perf_counter() - start) / STEPS * 1000


def cost() -> None:
    """Two processes take turns. The first turn compiles."""
    process = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with process() as without, process() as portable:
        turns = [
            (without.submit(milliseconds, False).result(), portable.submit(milliseconds, True).result())
            for _ in range(1 + ROUNDS)
        ][1:]
    ratio = statistics.median(held / free for free, held in turns)
    table(["ms a step", "without", "portable", "ratio"], [["DeepFM", *np.median(turns, axis=0), ratio]])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cost"]:
            cost()
        case ["operations"]:
            compare(["without", "portable"], [])
        case ["models", *names] if names:
            compare(["portable"], names)
        case ["hashes", *arguments]:
            print(json.dumps(hashes(*arguments)))
        case _:
            sys.exit(__doc__)
