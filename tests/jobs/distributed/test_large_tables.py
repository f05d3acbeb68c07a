"""A table that is sharded, and large enough for its checkpoints to have parts."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest
import safetensors.numpy
from support import child_environment, wait_for

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._artifacts import large_files
from tensorspan.jobs._artifacts.verify import verify_run

BUCKETS = 300_000  # two blocks of 16 floats
CONFIG = f"""
[data]
label = "y"
[features]
shop = {{ kind = "vocabulary" }}
user = {{ kind = "hashed", buckets = {BUCKETS} }}
[model]
name = "fm"
[optimizer]
clip_norm = 0.05
[train]
batch_size = 256
epochs = 2
patience = 0
checkpoint_steps = 8
"""


def log(spark, shops):
    rng = np.random.default_rng(shops)
    users = rng.zipf(1.2, 8000)
    return dataframe_from_arrow(
        spark, pa.table({"shop": rng.integers(shops, size=8000), "user": users, "y": rng.random(8000) < 0.3})
    )


@pytest.fixture(scope="module")
def alone(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    (folder / "job.toml").write_text(CONFIG)
    jobs.train(log(spark, 5), folder / "run", folder / "job.toml")
    return folder


def best_state(run):
    """Put together as docs/training.md describes the files."""
    (file,) = (run / "checkpoints").glob("*.json")
    arrays = safetensors.numpy.load_file(file.with_suffix(".safetensors"))
    for index, parts in enumerate(json.loads(file.read_text())["parts"]):
        names = [f".part-{index}-{number}.safetensors" for number in range(len(parts["sha256"]))]
        pieces = [safetensors.numpy.load_file(file.with_suffix(name))[parts["array"]] for name in names]
        arrays[parts["array"]] = np.concatenate(pieces)
    return arrays


def test_a_checkpoints_parts_hold_the_runs_weights_and_are_verified(alone):
    weights = safetensors.numpy.load_file(alone / "run" / "weights.safetensors")
    state = best_state(alone / "run")
    for name, array in weights.items():
        np.testing.assert_array_equal(state[f"params.{name}"], array)
    parts = sorted((alone / "run" / "checkpoints").glob("*.part-*"))
    assert len(parts) == 6
    sound = parts[3].read_bytes()
    parts[3].write_bytes(sound[:-1] + b"?")
    try:
        with pytest.raises(bridge.DatasetError, match=r"part-1-1\.safetensors is damaged"):
            verify_run(jobs.load(alone / "run")._stored)
        with pytest.raises(bridge.DatasetError, match=r"part-1-1\.safetensors is damaged"):
            jobs.train(alone / "run" / "data", alone / "refused", init_from=alone / "run")
    finally:
        parts[3].write_bytes(sound)


def test_predictions_from_a_mapped_file_are_the_models(alone, monkeypatch):
    monkeypatch.setattr(large_files, "MAPPED_FROM_BYTES", 1)
    run = jobs.load(alone / "run", device="cpu")
    rows = {"shop": [0, 1, None], "user": [1, 2, 3]}
    inputs = run._scorer.target.inputs
    logits = run.model(inputs.batch(inputs.pack(run.transform.apply(rows))))
    np.testing.assert_allclose(run.predict(rows), 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert not run._scorer._predictor._tables[0].weight.flags.owndata


@pytest.mark.filterwarnings("ignore:these rows are unlike", "ignore:this run is no better")
def test_a_warm_start_moves_rows_across_parts(alone, spark, tmp_path):
    frozen_in_effect = {"optimizer": {"learning_rate": 1e-30}, "train": {"epochs": 1}}
    jobs.train(log(spark, 9), tmp_path / "run", frozen_in_effect, init_from=alone / "run")
    old, new = (best_state(run)["params.fields.embedding.weight"] for run in (alone / "run", tmp_path / "run"))
    assert len(new) == len(old) + 4
    np.testing.assert_array_equal(new[-BUCKETS:], old[-BUCKETS:])


def workers_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "tensorspan.jobs._distributed.worker" in child.cmdline():
                found.append(child)
    return found


@pytest.mark.slow
@pytest.mark.extended
def test_two_four_and_eight_workers_give_one_workers_bits_across_kills_and_a_damaged_part(alone, tmp_path):
    checkpoints = tmp_path / "run" / "checkpoints"
    (tmp_path / "job.toml").write_text(CONFIG + "restarts = 0")

    def train(workers, until=None):
        command = [sys.executable, "-m", "tensorspan.jobs", "train", alone / "run" / "data", "--config=job.toml"]
        command += ["--out=run", "--resume", f"--workers={workers}"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, env=child_environment(), **options) as process:
            if until:
                reached = checkpoints / f"step-{until:012}.json"
                wait_for(lambda: process.poll() is not None or reached.exists(), f"step {until}", 600)
                for worker in workers_of(process)[-1:]:
                    worker.kill()
            printed = process.communicate(timeout=600)[0]
        assert process.returncode == (2 if until else 0) and f"in {workers} workers" in printed, printed
        return printed

    train(2, until=16)
    newest = max(checkpoints.glob("*.json"))
    newest.with_suffix(".part-2-1.safetensors").write_bytes(b"cut")
    assert "part-2-1.safetensors is damaged" in train(8, until=32)
    assert "resuming after step" in train(4)
    assert jobs.load(tmp_path / "run").metrics["weights_sha256"] == jobs.load(alone / "run").metrics["weights_sha256"]
    files = [
        {file.name: file.read_bytes() for file in run.glob("run/checkpoints/*.safe*")} for run in (tmp_path, alone)
    ]
    assert files[0] == files[1]
