"""Tasks carry tensorspan's code with them."""

import functools

from pyspark import cloudpickle
from support import run_python

from tensorspan.bridge._base import html
from tensorspan.bridge._base.ship import ship_by_value
from tensorspan.bridge._datasets import shuffle


def test_a_task_runs_where_tensorspan_cannot_be_imported(tmp_path):
    task = ship_by_value(functools.partial(map, html.escaped))
    (tmp_path / "task").write_bytes(cloudpickle.dumps(task))
    code = f"""
        import pickle, sys

        sys.modules["tensorspan"] = None
        print(*pickle.load(open({str(tmp_path / "task")!r}, "rb"))(["<a>"]))
    """
    assert run_python(code).stdout == "&lt;a&gt;\n"


def test_a_task_gets_the_current_value_of_a_constant(monkeypatch):
    for rounds in (8, 3):
        monkeypatch.setattr(shuffle, "ROUNDS", rounds)
        assert len(list(ship_by_value(shuffle.key_words)("key"))) == rounds
