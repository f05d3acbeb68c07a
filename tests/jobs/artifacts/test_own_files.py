"""Nothing of ours is read as input, and nothing of a user's is deleted."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from support import TESTS

from tensorspan import bridge, jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.output import claim_folder
from tensorspan.jobs._artifacts.run import is_finished, open_run
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.predict_files import predict_files
from tensorspan.jobs._io.files import list_files
from tensorspan.jobs._io.scratch import scratch_in, shared_folder

FIXTURES = TESTS / "fixtures"

KILLED_WHILE_REPAIRING = """
import os, sys
from tensorspan.jobs._io.scratch import scratch_in, shared_folder

with scratch_in(None, sys.argv[1]) as scratch, shared_folder(scratch) as (folder, _):
    (folder / "00000000.data").write_text("x\\n1\\n")
    os.kill(os.getpid(), 9)
"""


def names_in(pattern):
    return [file.name for file in list_files(str(pattern))[1]]


def test_the_copy_that_a_killed_job_left_is_never_input_and_the_next_job_clears_it(spark, tmp_path):
    (tmp_path / "today.csv").write_text("x\n1\n")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_REPAIRING, tmp_path]).returncode == -9
    (copy,) = tmp_path.rglob("*.data")
    for pattern in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert names_in(pattern) == ["today.csv"]
        read = spark.read.option("recursiveFileLookup", True).text(str(pattern))
        assert [uri.rpartition("/")[2] for uri in read.inputFiles()] == ["today.csv"]

    with scratch_in(spark, str(tmp_path)) as live, shared_folder(live) as (staged, _):
        assert not copy.exists()
        with scratch_in(spark, str(tmp_path)):
            assert staged.exists()
    assert os.listdir(tmp_path) == ["today.csv"]


def test_another_machines_scratch_folder_stays_for_a_week(tmp_path):
    names = [f".tensorspan-scratch-{int(time.time()) - days * 86400}-00000000-{'0' * 16}" for days in (6, 8)]
    for name in names:
        (tmp_path / name / ".files").mkdir(parents=True)
    with scratch_in(None, str(tmp_path)):
        pass
    assert os.listdir(tmp_path) == names[:1]


def test_runs_prepared_data_and_half_written_output_among_the_input_are_passed_over(tmp_path):
    shutil.copytree(FIXTURES / "labels-1" / "data", tmp_path / "prepared")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "started.json").write_text('{\n "format": "tensorspan.started"}')
    for name in ("_temporary/part-0.json", "monday/started.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text('{"x": 1}')
    for pattern in ("", "*", "*/*.json", "**/*.json"):
        assert list_files(str(tmp_path / pattern))[1] == [tmp_path / "monday" / "started.json"]
    assert names_in(tmp_path / "_temp*") == ["part-0.json"]


def test_a_refused_job_removes_its_own_files_and_none_that_appeared_beside_them(tmp_path):
    with pytest.raises(jobs.JobError, match="refused"), claim_folder(folder_at(tmp_path / "out")):
        shutil.copytree(FIXTURES / "labels-1" / "data", tmp_path / "out" / "data")
        for name in ("job.log", "data/train/notes.txt"):
            (tmp_path / "out" / name).write_text("mine")
        raise jobs.JobError("refused")
    left = {path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*")}
    assert left == {"job.log", "data", "data/train", "data/train/notes.txt"}


def test_predict_after_a_kill_scores_each_row_once_into_a_file_that_follows_the_umask(trained, tmp_path):
    lines = (trained / "clicks.csv").read_text().splitlines(keepends=True)[:11]
    (tmp_path / "today.csv").write_text("".join(lines), encoding="utf-16")
    subprocess.run([sys.executable, "-c", KILLED_WHILE_REPAIRING, tmp_path])
    next(tmp_path.rglob("*.data")).write_text("".join(lines))
    out = tmp_path / "scores.csv"
    before = os.umask(0o027)
    try:
        predict_files(open_run(folder_at(trained / "run")), str(tmp_path), str(out), ["row"], {}, None, Console(False))
    finally:
        os.umask(before)
    assert len(out.read_text().splitlines()) == len(lines)
    assert out.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["scores.csv", "today.csv"]


@pytest.mark.slow
def test_a_models_upload_that_the_store_refuses_is_an_error_and_leaves_no_finished_run(s3_server, relay, monkeypatch):
    from tensorspan.jobs._spark_ml.saving import _copy

    monkeypatch.setattr("tensorspan.bridge._base.storage.RETRY_PAUSES", (0,))
    run = folder_at(FIXTURES / "run-1")
    copy = folder_at(s3_server.uri("model/run", relay.port))
    relay.busy_for = "weights"
    with pytest.raises(bridge.DatasetError, match=r"weights\.safetensors"):
        _copy(run, copy)
    assert not is_finished(copy)
    relay.busy_for = None
    _copy(run, copy)
    assert {name: copy.read(name) for name in copy.files()} == {name: run.read(name) for name in run.files()}
