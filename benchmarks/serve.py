"""Serve the bank file's default run beside CatBoost and LightGBM, recommend on MovieLens, and explain beside shap.

    python benchmarks/serve.py FOLDER [latency] [recommend] [contributions]

FOLDER has bank-additional-full.csv.gz and MovieLens' u.data.
"""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _report import fresh, table
from _shap_peer import compare_with_shap
from packaging.requirements import Requirement

from tensorspan import jobs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

REQUESTS = 2000
ROUNDS = 10
SIX_COLUMNS = ["age", "campaign", "contact", "euribor3m", "job", "month"]
STARTS = {  # from a new process to the first score
    "`run.predict`": "from tensorspan import jobs; jobs.load('run').predict(record)",
    "ONNX Runtime": "import runpy; runpy.run_path('onnx/load.py')['load']()(record)",
    "CatBoost": "import catboost as c; c.CatBoostClassifier().load_model('catboost').predict_proba([*record.values()])",
    "LightGBM": "import lightgbm; lightgbm.Booster(model_file='lightgbm').predict([[0] * len(record)])",
}
INSTALLS = {
    "`run.predict`": "tensorspan[train]",
    "ONNX Runtime": "onnxruntime",
    "CatBoost": "catboost",
    "LightGBM": "lightgbm",
}

Call = tuple[Callable[[Any], object], Sequence[Any]]  # a function, and its argument for each request


def train(rows: pd.DataFrame, folder: Path, config: dict[str, Any]) -> None:
    """Train a job. Call it in a process of its own, so that no JVM runs while requests are timed."""
    rows.to_parquet(folder.with_suffix(".parquet"), index=False)
    jobs.train(folder.with_suffix(".parquet"), folder, config)


def bank_rows(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return rows to train on, and other rows, without their label, as requests."""
    rows = pd.read_csv(data / "bank-additional-full.csv.gz", sep=";").drop(columns="duration")
    rows = rows.sample(frac=1, random_state=0, ignore_index=True)
    return rows[REQUESTS:], rows[:REQUESTS].drop(columns="y")


def milliseconds(calls: Mapping[str, Call]) -> dict[str, np.ndarray]:
    """Time each request once, and return the median and the 99th percentile. The tools take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round in range(ROUNDS):
        for name, (function, arguments) in calls.items():
            function(arguments[round - 1])
            for argument in arguments[round::ROUNDS]:
                start = time.perf_counter()
                function(argument)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * np.percentile(own, [50, 99]) for name, own in times.items()}


def train_trees(rows: pd.DataFrame, folder: Path) -> tuple[Any, Any]:
    """Train both with their defaults, and stop early on a tenth of the rows."""
    import catboost
    import lightgbm

    inputs, labels = rows.drop(columns="y"), rows["y"] == "yes"
    texts = [name for name in inputs if inputs[name].dtype.kind not in "if"]
    cut = len(rows) // 10
    cat = catboost.CatBoostClassifier(cat_features=texts, verbose=0, allow_writing_files=False)
    cat.fit(inputs[cut:], labels[cut:], eval_set=(inputs[:cut], labels[:cut]), early_stopping_rounds=50)
    cat.save_model(folder / "catboost")
    inputs = inputs.astype(dict.fromkeys(texts, "category"))
    training = lightgbm.Dataset(inputs[cut:], labels[cut:])
    validation = lightgbm.Dataset(inputs[:cut], labels[:cut], reference=training)
    light = lightgbm.train(
        {"objective": "binary", "verbose": -1, "early_stopping_round": 50}, training, 1000, [validation]
    )
    light.save_model(folder / "lightgbm")
    print(f"CatBoost has {cat.tree_count_} trees, and LightGBM {light.num_trees()}.")
    return cat, light


def latency(data: Path, folder: Path) -> None:
    import onnxruntime

    rows, requests = bank_rows(data)
    fresh(train, rows, folder / "run", {"data": {"label": "y"}})
    run = jobs.load(folder / "run")
    run.export(folder / "onnx", format="onnx")
    run.warm_up()
    loader = runpy.run_path(str(folder / "onnx" / "load.py"))
    schema = json.loads((folder / "onnx" / "schema.json").read_text())
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx")
    cat, light = train_trees(rows, folder)
    texts = [name for name in requests if requests[name].dtype.kind not in "if"]
    codes = {
        name: {value: code for code, value in enumerate(own)}
        for name, own in zip(texts, light.pandas_categorical, strict=True)
    }

    def by_lightgbm(records: list[dict[str, Any]]) -> object:
        coded = [[codes[name].get(cell, -1) if name in codes else cell for name, cell in r.items()] for r in records]
        return light.predict(np.array(coded), num_threads=1)

    records = requests.to_dict("records")
    results = []
    for size in (1, 100):
        batches = [records[start : start + size] for start in range(0, REQUESTS - size + 1, 1 if size == 1 else 4)]
        lists = [[list(record.values()) for record in batch] for batch in batches]
        calls: dict[str, Call] = {
            "`run.predict`, from records": (run.predict, batches),
            "ONNX Runtime, from arrays": (
                lambda x: session.run(None, x),
                [loader["to_inputs"](schema, b) for b in batches],
            ),
            "ONNX Runtime, from records by `load.py`": (loader["load"](), batches),
            "CatBoost, from lists": (cat.predict_proba, [own[0] for own in lists] if size == 1 else lists),
            "CatBoost, from a pandas frame": (cat.predict_proba, list(map(pd.DataFrame, batches))),
            "LightGBM, from records coded by hand": (by_lightgbm, batches),
        }
        results.append(milliseconds(calls))
    header = ["ms", "1 record, median", "99th percentile", "100 records, median", "99th percentile"]
    table(header, [[name, *results[0][name], *results[1][name]] for name in results[0]])
    starts = [
        [name, cold_start(code, records[0], folder), installed_bytes(INSTALLS[name]) / 1e6]
        for name, code in STARTS.items()
    ]
    table(["", "cold start, s", "installed, MB"], starts)


def cold_start(code: str, record: dict[str, Any], folder: Path) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"record = {record!r}\n{code}"], cwd=folder, check=True)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def installed_bytes(requirement: str) -> int:
    """Add up the files of a package and of all that it requires, without compiled Python files."""
    waiting = [Requirement(requirement)]
    seen = set()
    files = set()
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        files |= {Path(file.locate()) for file in metadata.files(wanted.name) or [] if file.suffix != ".pyc"}
        for needed in map(Requirement, metadata.requires(wanted.name) or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *wanted.extras}):
                waiting.append(needed)
    return sum(file.stat().st_size for file in files if file.exists())


def recommend(data: Path, folder: Path) -> None:
    log = pd.read_csv(data / "u.data", sep="\t", names=["user", "item", "rating", "at"])
    fresh(train, log, folder / "events", {"data": {"events": {"user": "user", "item": "item", "time": "at"}}})
    run = jobs.load(folder / "events")
    run.warm_up()
    times = milliseconds({"`recommend`": (run.recommend, [{"user": int(user)} for user in log["user"].unique()])})
    table(["ms for one user", "median", "99th percentile"], [[name, *own] for name, own in times.items()])


def contributions(data: Path, folder: Path) -> None:
    rows, requests = bank_rows(data)
    results = []
    for columns in (SIX_COLUMNS, list(requests)):
        path = folder / f"of-{len(columns)}"
        fresh(train, rows[[*columns, "y"]], path, {"data": {"label": "y"}, "model": {"name": "deepfm"}})
        results += compare_with_shap(path, rows, requests)
    header = ["columns", "error", "rows a second", "shap's samples", "its error", "its rows a second", "speed-up"]
    table(header, results)


if __name__ == "__main__":
    for part in (latency, recommend, contributions):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(sys.argv[1]), Path(scratch))
