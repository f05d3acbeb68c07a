"""Programs that follow the last release's manual keep working.

`released_api.json` has the names, parameters, errors, flags and config keys that this manual shows, and no others.
"""

import json
from pathlib import Path

import pytest
import surface

from tensorspan.jobs._assembly.architectures import ARCHITECTURES
from tensorspan.jobs._assembly.targets.next_items import NextItems
from tensorspan.jobs._assembly.targets.retrieval import Retrieval
from tensorspan.jobs._assembly.targets.tasks import TASKS
from tensorspan.jobs._cli import _parser
from tensorspan.jobs._config.config import read_config
from tensorspan.models.internal import RULES

RELEASED = json.loads(Path(__file__).with_name("released_api.json").read_text())
CHANGED_ON_PURPOSE = {"tensorspan.models.configure"}  # CHANGELOG.md has the upgrade step for each of these.


def takes_every_call(before, now):
    """Whether all calls that suited the parameters `before` mean the same with those of `now`."""
    positional = before[: before.index("*")] if "*" in before else [p for p in before if not p.startswith("**")]
    added = [parameter for parameter in now if parameter not in before]
    return (
        now[: len(positional)] == positional
        and set(before) - {"*"} <= set(now)
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


@pytest.mark.parametrize(
    ("now", "expected"),
    [("a b=1 * c=2 d=3", True), ("a b=1 c=2", True), ("a * b=1 c=2", False), ("a b=0 * c=2", False),
     ("a b=1 * c=2 d", False), ("a b=1", False), ("x b=1 * c=2", False)],
)  # fmt: skip
def test_the_check_of_parameters_tells_a_break_from_an_addition(now, expected):
    assert takes_every_call(["a", "b=1", "*", "c=2"], now.split()) == expected


def test_every_public_name_takes_the_calls_that_it_took():
    now = surface.names()
    assert RELEASED["names"].keys() <= now.keys()
    with_parameters = {name: before for name, before in RELEASED["names"].items() if before is not None}
    changed = {name for name, before in with_parameters.items() if not takes_every_call(before, now[name])}
    assert changed == CHANGED_ON_PURPOSE


def test_every_error_is_caught_as_before():
    now = surface.errors()
    for name, bases in RELEASED["errors"].items():
        assert set(bases) <= set(now[name]), name


def test_every_command_takes_the_flags_that_it_took():
    now = surface.flags(_parser())
    for flag, before in RELEASED["flags"].items():
        assert now[flag] | {"choices": None} == before | {"choices": None}, flag
        assert now[flag]["choices"] is None or set(before["choices"]) <= set(now[flag]["choices"]), flag
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    added = [flag for flag in now.keys() - RELEASED["flags"].keys() if flag.split()[0] in commands]
    assert not [flag for flag in added if now[flag].get("required")]


def test_every_key_of_the_config_takes_its_choices():
    monitors = [metric for target in (*TASKS.values(), Retrieval, NextItems) for metric in target.monitors()]
    named = {"data.task": TASKS, "model.name": ARCHITECTURES, "optimizer.name": RULES, "train.monitor": monitors}
    defaults = read_config().tables
    for path, choices in RELEASED["config"].items():
        section, key = path.split(".")
        assert key in defaults[section], path
        for choice in choices:
            assert getattr(getattr(read_config({section: {key: choice}}), section), key) == choice
            assert path not in named or choice in named[path]
