import json
import shutil

import pytest
from support import TESTS

from tensorspan import bridge, jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._store.records import PreparedRecord, RunRecord, StartedRecord, read_record, write_record

STORED = TESTS / "fixtures" / "run-1"


@pytest.mark.parametrize(("kind", "folder"), [(RunRecord, ""), (StartedRecord, ""), (PreparedRecord, "data")])
def test_a_record_is_written_as_the_first_release_wrote_it(tmp_path, kind, folder):
    write_record(folder_at(tmp_path), read_record(folder_at(STORED / folder), kind))
    assert json.loads((tmp_path / kind.FILE).read_text()) == json.loads((STORED / folder / kind.FILE).read_text())


def test_a_record_of_another_shape_is_named_with_its_field(tmp_path):
    folder = folder_at(shutil.copytree(STORED, tmp_path / "run"))
    body = folder.read_json("run.json", RunRecord.FORMAT, 1)
    folder.write_json("run.json", body | {"best_steps": "three"})
    with pytest.raises(bridge.DatasetError, match=r"run\.json is damaged: .*best_steps"):
        jobs.load(tmp_path / "run")
