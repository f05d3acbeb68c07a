"""Write tests/fixtures/tensorflow.json: what TensorFlow's kernels give for FTRL and Adagrad dual averaging.

Run it in an environment that has TensorFlow. tensorspan doesn't depend on it.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

CASES: list[tuple[str, dict[str, float]]] = [
    ("ftrl", {}),
    ("ftrl", {"l1": 0.8, "l2": 0.3}),
    ("ftrl", {"l1": 0.1, "l2_shrinkage": 0.2, "learning_rate_power": -0.7, "initial_accumulator_value": 0.5}),
    ("ftrl", {"l2": 0.1, "beta": 1.0}),
    ("adagrad_da", {}),
    ("adagrad_da", {"l1": 0.3, "l2": 0.4, "initial_accumulator_value": 0.2}),
]
RATE, TOUCHED = 0.25, [[0, 2], [2, 3], [0, 2], [1, 2]]


def run(name: str, options: dict[str, float], start: Any, gradients: Any, sparse: bool) -> list[Any]:
    weights, sums = tf.Variable(start), tf.Variable(np.zeros_like(start))
    squares = tf.Variable(np.full_like(start, options.get("initial_accumulator_value", 0.1)))
    for step, (gradient, rows) in enumerate(zip(gradients, TOUCHED, strict=True), 1):
        common = {"var": weights.handle, "lr": RATE, "l1": options.get("l1", 0.0)}
        common |= {"grad": gradient[rows], "indices": rows} if sparse else {"grad": gradient}
        l2 = options.get("l2", 0.0) + options.get("beta", 0.0) / (2 * RATE)  # as TensorFlow's optimizer passes beta
        if name == "ftrl":
            kernel = tf.raw_ops.ResourceSparseApplyFtrlV2 if sparse else tf.raw_ops.ResourceApplyFtrlV2
            more = {
                "l2_shrinkage": options.get("l2_shrinkage", 0.0),
                "lr_power": options.get("learning_rate_power", -0.5),
            }
            kernel(accum=squares.handle, linear=sums.handle, l2=l2, **more, **common)
        else:
            kernel = tf.raw_ops.ResourceSparseApplyAdagradDA if sparse else tf.raw_ops.ResourceApplyAdagradDA
            kernel(
                gradient_accumulator=sums.handle,
                gradient_squared_accumulator=squares.handle,
                l2=l2,
                global_step=step,
                **common,
            )
    return weights.numpy().tolist()


if __name__ == "__main__":
    start, *gradients = np.random.default_rng(0).standard_normal((5, 5, 2)).astype(np.float32)
    cases = [
        {"name": name, "options": options}
        | {key: run(name, options, start, gradients, key == "sparse") for key in ("dense", "sparse")}
        for name, options in CASES
    ]
    given = {"rate": RATE, "start": start.tolist(), "gradients": np.array(gradients).tolist(), "touched": TOUCHED}
    text = json.dumps({"tensorflow": tf.__version__, **given, "cases": cases})
    (Path(__file__).parents[1] / "tests" / "fixtures" / "tensorflow.json").write_text(text + "\n")
