import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import safetensors.numpy
from clicks import CONFIG, click_table
from support import TESTS, child_environment, wait_for

from tensorspan import bridge, jobs, models
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._assembly.inputs import Inputs
from tensorspan.jobs._training import checkpoints


@pytest.fixture
def stop_at(monkeypatch):
    """Sends this process a real signal during its n-th step from now."""

    def arm(count, number=signal.SIGINT):
        left, step = [count], models.Trainer.step

        def counting(*arguments):
            left[0] -= 1
            if left[0] == 0:
                os.kill(os.getpid(), number)
            return step(*arguments)

        monkeypatch.setattr(models.Trainer, "step", counting)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield arm
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.zipf(1.5, (300, 2)), 29).astype(np.int32)
    table = pa.table(
        {"a": ids[:, 0], "b": ids[:, 1], "x": rng.standard_normal(300, np.float32), "label": np.float32(ids[:, 0] % 2)}
    )
    spec = {"ids": bridge.Tensor(["a", "b"]), "numbers": bridge.Tensor(["x"]), "label": bridge.Tensor()}
    return bridge.materialize(table, tmp_path_factory.mktemp("repeated"), spec)


def fit(dataset, name="adam", rate=0.05, **options):
    model = models.DeepFM(models.FieldSpec(30, 2, 1, dim=4), key=jax.random.key(0), hidden=[8], dropout=0.3)
    optimizer = models.optimizer(name, lambda step: rate / (1 + 0.1 * step))
    options = {"batch_size": 32, "epochs": 3, "embedding_updates": "sparse"} | options
    return jobs.fit(model, models.binary_loss, dataset, optimizer, **options)


def saved_steps(folder):
    return sorted(int(file.stem[5:]) for file in folder.glob("step-*.json"))


@pytest.mark.parametrize("name", ["adam", pytest.param("ftrl", marks=pytest.mark.slow)])  # optax's, and ours
def test_stopped_and_resumed_is_as_if_left_alone(repeated, tmp_path, stop_at, name):
    alone = fit(repeated, name)
    stop_at(14)
    with pytest.raises(KeyboardInterrupt):
        fit(repeated, name, out=tmp_path, resume=True)
    assert saved_steps(tmp_path) == [10, 14]
    resumed = fit(repeated, name, out=tmp_path, resume=True)
    assert resumed.state.equals(alone.state) and resumed.history == alone.history and int(alone.state.step) == 30


def test_a_damaged_checkpoint_falls_back_and_old_ones_are_pruned(repeated, tmp_path, stop_at, capsys):
    options = {"checkpoint_steps": 4, "keep_checkpoints": 3, "out": tmp_path}
    stop_at(27)
    with pytest.raises(KeyboardInterrupt):
        fit(repeated, **options)
    assert saved_steps(tmp_path) == [20, 24, 27]
    (tmp_path / "step-000000000027.safetensors").write_bytes(b"cut")
    with pytest.raises(jobs.JobError, match=r"\[train\] seed was 0, and is now 1"):
        fit(repeated, resume=True, seed=1, **options)
    with pytest.raises(jobs.JobError, match="nothing is overwritten"):
        fit(repeated, **options)
    resumed = fit(repeated, resume=True, progress=True, **options)
    out, err = capsys.readouterr()
    assert "27.safetensors is damaged" in err and "resuming after step 24" in out
    assert resumed.state.equals(fit(repeated).state)


def test_a_checkpoint_of_a_newer_format_is_not_passed_over_whatever_its_path_says(repeated, tmp_path):
    out = tmp_path / "the disk is damaged"
    fit(repeated, out=out, epochs=1)
    (newest,) = out.glob("*.json")
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"version": 99}))
    with pytest.raises(bridge.DatasetError, match="Upgrade tensorspan"):
        fit(repeated, out=out, epochs=1, resume=True)


def test_a_failed_checkpoint_is_written_again(repeated, tmp_path, monkeypatch):
    def with_a_file_in_the_way(*arguments):
        if not out.exists():
            out.touch()
        return step(*arguments)

    out = tmp_path / "out"
    step = models.Trainer.step
    monkeypatch.setattr(models.Trainer, "step", with_a_file_in_the_way)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(sleep=lambda _: out.unlink()))
    with pytest.warns(match="can't create.*Trying again"):
        fit(repeated, out=out, epochs=1)
    assert saved_steps(out) == [10]


def test_checkpoints_by_time(repeated, tmp_path):
    fit(repeated, out=tmp_path, epochs=1, checkpoint_seconds=0, keep_checkpoints=99)
    assert saved_steps(tmp_path) == list(range(1, 11))


@pytest.mark.slow
def test_plateaus_cut_the_rate_and_survive_a_resume(repeated, tmp_path, stop_at):
    rows = repeated[:]
    contrary = {"a": rows["ids"][:, 0], "b": rows["ids"][:, 1], "x": rows["numbers"][:, 0], "label": 1 - rows["label"]}
    spec = {"ids": bridge.Tensor(["a", "b"]), "numbers": bridge.Tensor(["x"]), "label": bridge.Tensor()}
    options = {
        "valid": bridge.materialize(pa.table(contrary), tmp_path / "valid", spec),
        "epochs": 9,
        "patience": 3,
        "plateau_factor": 1e-9,
    }
    alone = fit(repeated, **options)
    losses = [epoch["valid"]["loss"] for epoch in alone.history]
    assert len(losses) == 4 and int(alone.state.step) == 10
    assert losses[1] > 1.1 * losses[0]
    assert losses[2:] == pytest.approx([losses[1]] * 2)
    stop_at(30)
    with pytest.raises(KeyboardInterrupt):
        fit(repeated, out=tmp_path / "out", **options)
    resumed = fit(repeated, out=tmp_path / "out", resume=True, **options)
    assert resumed.history == alone.history and resumed.state.equals(alone.state)


def test_a_model_and_a_loss_of_ones_own(tmp_path):
    x = np.random.default_rng(0).standard_normal(512, np.float32)
    dataset = bridge.materialize(pa.table({"x": x, "y": 3 * x + 1}), tmp_path)

    def squared_error(model, batch, key):
        return (jax.vmap(model)(batch["x"]) - batch["y"]) ** 2

    line = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    first = jobs.fit(line, squared_error, dataset, models.optimizer("sgd", 0.1), epochs=3)
    assert (first.model.weight.item(), first.model.bias.item()) == pytest.approx((3, 1), abs=0.01)
    second = jobs.fit(line, squared_error, dataset, models.optimizer("sgd", 0.1), epochs=1, state=first.state)
    assert int(second.state.step) == 64


def test_resume_on_a_finished_run_does_nothing_and_names_any_difference(trained, tmp_path, spark, capsys):
    run = tmp_path / "run"
    shutil.copytree(trained / "run", run)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    again = jobs.train(trained / "clicks.csv", run, CONFIG, resume=True, progress=True)
    assert again.metrics == jobs.load(trained / "run").metrics and "finished already" in capsys.readouterr().out
    with pytest.raises(jobs.JobError, match=r"\[optimizer\] learning_rate was 0.01, and is now 0.5"):
        jobs.train(trained / "clicks.csv", run, CONFIG | {"optimizer": {"learning_rate": 0.5}}, resume=True)
    with pytest.raises(jobs.JobError, match=r"the train data was '2,\d+ rows.*and is now '1,"):
        jobs.train(dataframe_from_arrow(spark, click_table()[:2000]), run, CONFIG, resume=True)
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before


def test_groups_and_freezing_in_the_config(trained, tmp_path):
    (tmp_path / "config.toml").write_text(
        "[optimizer]\n"
        'frozen = ["deep.head.bias"]\n[optimizer.groups."*linear*"]\nname = "ftrl"\nl1 = 1e6\n[train]\nepochs = 1\n'
    )
    model = jobs.train(trained / "run" / "data", tmp_path / "run", tmp_path / "config.toml").model
    assert not model.fields.linear.weight.any() and not model.deep.head.bias.any() and model.deep.layers[0].bias.any()
    with pytest.raises(jobs.JobError, match="'wide' matches no parameter"):
        jobs.train(trained / "run" / "data", tmp_path / "other", {"optimizer": {"groups": {"wide": {}}}})


def best_state(run):
    (file,) = (run / "checkpoints").glob("*.safetensors")
    return safetensors.numpy.load_file(file)


@pytest.mark.filterwarnings("ignore:these rows are unlike", "ignore:this run is no better")
def test_init_from_keeps_ids_rows_state_and_scaling(trained, tmp_path, spark):
    table = click_table(1000)
    today = table.set_column(2, "city", [["paris", "lima"] * 500]).set_column(4, "price", [np.arange(1000.0) + 500])
    config = {"train": {"epochs": 1, "embedding_updates": "sparse"}}
    jobs.prepare(dataframe_from_arrow(spark, today), tmp_path / "prepared", init_from=trained / "run")
    old, new = (
        jobs.load(trained / "run"),
        jobs.train(tmp_path / "prepared", tmp_path / "run", config, init_from=trained / "run"),
    )

    before, after = old.transform.apply(table), new.transform.apply(table)
    assert all(np.array_equal(before[key], after[key]) for key in before)
    assert new.transform.vocabulary("city")["value"].to_pylist()[4:] in (["lima", "paris"], ["paris", "lima"])
    # Today has none of the old cities, and no price in the low buckets, whose rows lie after the cities'.
    rows = [
        np.array([Inputs(run.transform).starts[name] + 3 + i for name in ("city", "price.bucket") for i in range(4)])
        for run in (old, new)
    ]
    assert (rows[0] != rows[1]).any()
    yesterday, now = best_state(trained / "run"), best_state(tmp_path / "run")
    tables = [name for name in yesterday if name.endswith(("fields.embedding.weight", "fields.linear.weight"))]
    assert len(tables) == 6 and now["step"] == yesterday["step"] + new.metrics["steps"]
    for name in tables:
        np.testing.assert_array_equal(now[name][rows[1]], yesterday[name][rows[0]])
        assert yesterday[name][rows[0]].all() and now[name][rows[1][3] + 1].all()

    for source, changes, message in [
        (trained / "clicks.csv", {"features": {"city": {"kind": "hashed", "buckets": 9}}}, "feature 'city'"),
        (trained / "clicks.csv", {"model": {"embedding_dim": 8}}, "embedding_dim = 4"),
        (trained / "run" / "data", {}, "'city' doesn't continue"),
        (tmp_path / "prepared", {"optimizer": {"name": "adagrad"}}, "another optimizer"),
        (dataframe_from_arrow(spark, today).drop("hour"), {}, "no column 'hour'"),
    ]:
        with pytest.raises(jobs.JobError, match=message):
            jobs.train(source, tmp_path / "refused", changes, init_from=tmp_path / "run")


@pytest.mark.slow
def test_the_command_resumes_after_sigkill_and_sigterm_in_mid_epoch(trained, tmp_path, capsys):
    (tmp_path / "config.toml").write_text("[train]\nepochs = 2\nbatch_size = 8\ncheckpoint_steps = 7\n")
    arguments = ["train", trained / "run" / "data", "--config", tmp_path / "config.toml", "--resume", "--out"]
    folder = tmp_path / "run" / "checkpoints"
    for number, after, status in [(signal.SIGKILL, 50, -9), (signal.SIGTERM, 350, 143)]:
        command = [sys.executable, "-m", "tensorspan.jobs", *arguments, tmp_path / "run"]
        with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True) as process:
            wait_for(
                lambda after=after: process.poll() is not None or max(saved_steps(folder), default=0) > after,
                "a checkpoint",
            )
            process.send_signal(number)
            printed = process.communicate()[0]
        newest = json.loads((folder / f"step-{saved_steps(folder)[-1]:012}.json").read_text())["progress"]
        assert process.returncode == status and newest["batch"] > 0
    assert f"saved after step {newest['steps']}" in printed

    def train(name):
        run = jobs.train(
            trained / "run" / "data", tmp_path / name, tmp_path / "config.toml", resume=True, progress=True
        )
        return run.metrics | {"examples_per_second": 0, "input_wait_share": 0}

    resumed = train("run")
    assert f"resuming after step {newest['steps']}" in capsys.readouterr().out
    assert resumed == train("alone")


def test_a_second_job_in_a_runs_folder_is_refused(trained):
    from tensorspan.bridge._base.storage import folder_at
    from tensorspan.jobs._artifacts.output import exclusive

    with exclusive(folder_at(trained / "run")), pytest.raises(jobs.JobError, match="another job is running"):
        jobs.train(trained / "clicks.csv", trained / "run", CONFIG, resume=True)


def counting(folder, **options):
    """Each step adds 1 to the rows 1 and 4999 of a table."""

    def loss(table, batch, key):
        return -2 * table(batch["id"])[:, 0]

    table = models.Embedding(5000, 1, vectors=np.arange(5000)[:, None], inputs=["id"])
    dataset = bridge.materialize(pa.table({"id": np.int32([1, 4999] * 4)}), folder / "rows")
    return jobs.fit(table, loss, dataset, models.optimizer("sgd", 1.0), batch_size=8, out=folder / "out", **options)


def test_a_stored_checkpoint_in_parts_resumes(tmp_path, capsys):
    shutil.copytree(TESTS / "fixtures" / "checkpoint-2", tmp_path / "out")
    fitted = counting(tmp_path, epochs=3, resume=True, progress=True)
    assert "resuming after step 2" in capsys.readouterr().out
    np.testing.assert_array_equal(fitted.model.weight[:, 0], np.arange(5000) + 3 * np.isin(np.arange(5000), [1, 4999]))
