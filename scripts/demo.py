"""Train on a synthetic click log, and compare the model with the probabilities that made the log."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tensorspan.models import auc

USERS, ITEMS, TASTES = 200, 100, 3
DEVICES, SLOTS = np.array(["phone", "tablet", "desktop"]), np.array(["top", "side", "feed", "footer"])


def click_log(rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
    """Synthetic impressions, and the true probability of each click. Most of the signal is in pairs of columns."""
    world, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    likes, traits = world.normal(size=(USERS, TASTES)), world.normal(size=(ITEMS, TASTES))
    appeal, fit = world.normal(0, 0.4, ITEMS), world.normal(0, 0.6, (len(DEVICES), len(SLOTS)))
    user, item = rng.integers(USERS, size=rows), rng.integers(ITEMS, size=rows)
    device, slot = rng.integers(len(DEVICES), size=rows), rng.integers(len(SLOTS), size=rows)
    price = rng.lognormal(3, 0.6, rows).round(2)
    logit = (
        -1.4 + 0.8 * (likes[user] * traits[item]).sum(1) + appeal[item] + fit[device, slot] - 0.5 * (np.log(price) - 3)
    )
    truth = 1 / (1 + np.exp(-logit))
    columns = {"user_id": user, "item_id": item, "device": DEVICES[device], "slot": SLOTS[slot], "price": price}
    return pa.table(columns | {"clicked": (rng.random(rows) < truth).astype(np.int8)}), truth


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="tensorspan-demo-") as folder:
        test, truth = click_log(20_000, seed=1)
        pyarrow.csv.write_csv(click_log(100_000, seed=0)[0], f"{folder}/clicks.csv")
        pyarrow.csv.write_csv(test, f"{folder}/later.csv")
        arguments = ["train", "clicks.csv", "--label", "clicked", "--test", "later.csv", "--out", "run"]
        print("On a synthetic click log:\n$ tensorspan", *arguments, flush=True)
        if status := subprocess.run([sys.executable, "-m", "tensorspan.jobs", *arguments], cwd=folder).returncode:
            sys.exit(status)
        metrics = json.loads(Path(folder, "run", "metrics.json").read_text())
    print(f"\ntest AUC of the model               {metrics['test']['auc']:.4f}")
    print(f"test AUC of the true probabilities  {auc(test['clicked'], truth):.4f}")


if __name__ == "__main__":
    main()
