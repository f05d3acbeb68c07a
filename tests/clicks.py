"""A small synthetic click log, and a way to run the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import child_environment

CONFIG = {
    "data": {"label": "clicked", "drop": ["row"]},
    "features": {
        "tags": {"kind": "vocabulary", "delimiter": "|", "weights": "shares", "combiner": "sqrtn"},
        "best tag": {"kind": "vocabulary", "shared": "tags"},
        "user_id": {"kind": "hashed", "buckets": 60_000, "dim": 3},
        "hot": {"kind": "identity", "column": "hour", "buckets": 24, "indicator": True},
        "city_hour": {"kind": "crossed", "columns": ["city", "hour"], "buckets": 50},
    },
    "model": {"embedding_dim": 4, "hidden": [16], "dropout": 0.1},
    "optimizer": {"learning_rate": 0.01},
    "train": {"epochs": 3},
}


def click_table(rows=3000):
    rng = np.random.default_rng(0)
    city, tag, price = rng.integers(4, size=rows), rng.integers(3, size=rows), rng.lognormal(size=rows).round(2)
    clicked = rng.random(rows) < 1 / (1 + np.exp(1 - city * 0.5 + tag + np.log(price + 0.01)))
    return pa.table(
        {
            "row": np.arange(rows),
            "user_id": rng.integers(50, size=rows),
            "city": pa.array(np.array(["oslo", "rome", "köln", "007"])[city], mask=rng.random(rows) < 0.05),
            "hour": rng.integers(24, size=rows),
            "price": pa.array(price, mask=rng.random(rows) < 0.05),
            "tags": np.array(["a", "b|a", "c|b|d"])[tag],
            "shares": np.array(["1", "2|0.5", "1|1|1"])[tag],
            "best tag": rng.choice(list("abe"), rows),
            "clicked": np.where(clicked, "yes", "no"),
        }
    )


def tensorspan(*arguments, prefix=(), python=None, cwd=None, **environment):
    command = [python, "-m", "tensorspan.jobs"] if python else [Path(sys.executable).with_name("tensorspan")]
    return subprocess.run(
        [*prefix, *command, *map(str, arguments)],
        env=child_environment(**environment),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
