import json
import shutil

import pytest
from support import TESTS

from tensorspan import bridge, jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.records import PreparedRecord, RunRecord, StartedRecord, read_record, write_record
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._config.identity import RUNTIME_KEYS

STORED = TESTS / "fixtures" / "run-1"


@pytest.mark.parametrize(("kind", "folder"), [(RunRecord, ""), (StartedRecord, ""), (PreparedRecord, "data")])
def test_an_old_record_is_written_in_todays_form_and_read_back_the_same(tmp_path, kind, folder):
    record = read_record(folder_at(STORED / folder), kind)
    write_record(folder_at(tmp_path), record)
    assert json.loads((tmp_path / kind.FILE).read_text())["version"] == 2
    assert read_record(folder_at(tmp_path), kind) == record


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("run-1", (0.001, 0, False, 0, 1)),
        ("labels-1", (0.05, 0, False, 0.01, 2)),
        ("events-1", (0.002, 0.3, True, 0.01, 2)),
    ],
)
def test_an_old_run_has_the_defaults_that_it_was_trained_with(name, expected):
    folder = folder_at(TESTS / "fixtures" / name)
    for record in (read_record(folder, RunRecord), read_record(folder, StartedRecord, folder.child("data"))):
        optimizer, train = record.config["optimizer"], record.config["train"]
        found = [optimizer[key] for key in ("learning_rate", "weight_decay", "anneal")]
        assert (*found, train["unknown_share"], train["epochs"]) == expected
        assert not train["portable"] and not train["refit"]


def test_migration_gives_every_deciding_key_a_value():
    """A key that it lacked would take today's default, whatever the old run did."""
    stored = read_record(folder_at(STORED), RunRecord).config
    for title, table in read_config().tables.items():
        assert table.keys() - stored[title].keys() == set(RUNTIME_KEYS.get(title, ()))


def test_a_run_stores_every_default(trained):
    stored = json.loads((trained / "run" / "run.json").read_text())["config"]
    for title, table in read_config().tables.items():
        assert table.keys() <= stored[title].keys()
    assert (stored["train"]["batch_size"], stored["train"]["monitor"]) == (32, "logloss")
    assert (stored["optimizer"]["b1"], stored["split"]["valid"]) == (0.9, 0.1)


def test_a_record_of_another_shape_is_named_with_its_field(tmp_path):
    folder = folder_at(shutil.copytree(STORED, tmp_path / "run"))
    body = folder.read_json("run.json", RunRecord.FORMAT, 1)
    folder.write_json("run.json", body | {"best_steps": "three"})
    with pytest.raises(bridge.DatasetError, match=r"run\.json is damaged: .*best_steps"):
        jobs.load(tmp_path / "run")
