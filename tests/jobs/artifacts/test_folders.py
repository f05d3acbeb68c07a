"""What the commands say of a folder is true."""

import shutil

import pytest
from clicks import CONFIG
from support import TESTS

from tensorspan import bridge, jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.output import exclusive
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inspect import inspect

LINEAR = {"model": {"name": "lr"}, "train": {"epochs": 1}}  # the quickest model to compile


def test_verify_finds_a_changed_byte_in_any_file_of_a_run(trained, tmp_path, capsys):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    files = [path for path in run.rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        content = path.read_bytes()
        place = content.rindex(b"1")
        path.write_bytes(content[:place] + b"2" + content[place + 1 :])
        with pytest.raises(bridge.DatasetError, match=f"{path.name} (is damaged|has format)"):
            inspect(str(run), True, Console(True))
        path.write_bytes(content)
    inspect(str(run), True, Console(True))
    assert capsys.readouterr().out.endswith("all checksums match\n")


def test_verify_lists_what_an_older_run_has_no_checksum_for(capsys):
    inspect(str(TESTS / "fixtures" / "run-1"), True, Console(True))
    assert capsys.readouterr().out.endswith("not checked: metrics.json\n")


def test_every_command_says_that_a_killed_prepare_is_unfinished(trained, tmp_path, monkeypatch):
    def as_a_kill_would_leave_it(transform, *arguments, **options):
        shutil.copytree(tmp_path / "whole", tmp_path / "half")
        save(transform, *arguments, **options)

    save = bridge.features.Transform.save
    monkeypatch.setattr(bridge.features.Transform, "save", as_a_kill_would_leave_it)
    jobs.prepare(trained / "clicks.csv", tmp_path / "whole", CONFIG)
    assert not (tmp_path / "whole" / "preparing").exists()
    commands = [
        lambda: jobs.prepare(trained / "clicks.csv", tmp_path / "half", CONFIG),
        lambda: jobs.train(tmp_path / "half", tmp_path / "run"),
        lambda: inspect(str(tmp_path / "half"), False, Console(False)),
    ]
    for command in commands:
        with pytest.raises(jobs.JobError, match="never finished"):
            command()
        with exclusive(folder_at(tmp_path / "half")), pytest.raises(jobs.JobError, match="another job is running"):
            command()


@pytest.mark.filterwarnings("ignore:this run is no better")
def test_a_job_without_a_data_section_is_prepared_trained_and_continued(spark, tmp_path):
    frame = spark.sql("SELECT id % 9 AS user_id, id % 5 AS item_id FROM range(400)")
    config = {"model": {"name": "two_tower", "item": ["item_id"], "hidden": [4]}, "train": {"epochs": 1}}
    jobs.prepare(frame, tmp_path / "data", config)
    first = jobs.train(tmp_path / "data", tmp_path / "first")
    second = jobs.train(tmp_path / "data", tmp_path / "second", init_from=tmp_path / "first")
    assert first.metrics["test"]["candidates"] == second.metrics["test"]["candidates"] == 5


def test_a_finished_etl_survives_a_later_failure_and_serves_the_corrected_job(trained, tmp_path, capsys):
    source = trained / "clicks.csv"
    with pytest.raises(jobs.JobError, match="the loss turned NaN"):
        jobs.train(source, tmp_path / "run", CONFIG | {"optimizer": {"learning_rate": 1e30}}, progress=True)
    assert "the ETL is kept" in capsys.readouterr().out
    files = bridge.open(tmp_path / "run" / "data" / "train").files
    run = jobs.train(source, tmp_path / "run", CONFIG)
    assert bridge.open(tmp_path / "run" / "data" / "train").files == files
    assert run.metrics["weights_sha256"] == jobs.load(trained / "run").metrics["weights_sha256"]


@pytest.fixture
def failed(trained, tmp_path):
    """The folder that a job leaves if it fails after its ETL. The user has put a file of their own among the data."""
    folder = tmp_path / "run"
    shutil.copytree(trained / "run" / "data", folder / "data")
    shutil.copy(trained / "run" / "started.json", folder)
    (folder / "failed").touch()
    shutil.copy(trained / "clicks.csv", folder / "data" / "mine.csv")
    return folder


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_refused_job_changes_nothing_in_a_failed_jobs_folder(trained, failed):
    before = contents(failed)
    with pytest.raises(jobs.JobError, match="clickd"):
        jobs.train(trained / "clicks.csv", failed, CONFIG | {"data": {"label": "clickd"}})
    assert contents(failed) == before


def test_a_failed_jobs_data_stays_when_it_is_the_input_by_another_path(failed, tmp_path):
    before = contents(failed / "data")
    (tmp_path / "link").symlink_to(failed / "data")
    jobs.train(tmp_path / "link", failed, {"train": {"epochs": 1}})
    assert contents(failed / "data") == before


def test_a_failed_jobs_data_does_not_pass_for_that_of_a_run_on_other_data(failed):
    jobs.train(TESTS / "fixtures" / "labels-1" / "data", failed, {"train": {"epochs": 1}})
    assert [path.name for path in (failed / "data").iterdir()] == ["mine.csv"]
    inspect(str(failed), True, Console(False))


def test_a_job_with_other_features_prepares_anew_in_a_failed_jobs_folder(failed):
    fewer = LINEAR | {"data": {"label": "clicked", "drop": ["row", "price"]}}
    jobs.train(failed / "data" / "mine.csv", failed, fewer)
    for features in (failed / "features", failed / "data" / "features"):
        assert "price" not in bridge.features.load(features).columns
    assert (failed / "data" / "mine.csv").exists() and not (failed / "data-again").exists()
    inspect(str(failed), True, Console(False))


@pytest.mark.slow
def test_the_cache_is_checked_before_the_etl_and_can_be_named(trained, s3_server, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TENSORSPAN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/no-home")
    out = s3_server.uri("no-home")
    with pytest.raises(jobs.JobError, match=r"/proc/no-home/tensorspan, which can't be written.*cache under \[train\]"):
        jobs.train(trained / "clicks.csv", out, CONFIG, progress=True)
    assert "reading" not in capsys.readouterr().out
    jobs.train(trained / "clicks.csv", out, CONFIG | {"train": {"epochs": 1, "cache": str(tmp_path)}})
    assert len(list(tmp_path.glob("*.arrow"))) >= 3
