"""The manual's examples run."""

import copy
import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy
import pyarrow.csv
import pyspark
import pytest
import surface
import tomllib
from clicks import click_table
from support import child_environment

from tensorspan import bridge, jobs, models
from tensorspan.jobs import callbacks, ml
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._tasks.defaults import with_static_defaults

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def section(page, title):
    """Return the text under a second-level heading."""
    return (ROOT / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def first_two_columns(text):
    """Map the name in the first cell of each table row to the second cell."""
    return {name: cell.strip() for name, cell in re.findall(r"^\| `(\w+)` \|([^|]*)\|", text, re.MULTILINE)}


COMMAND_PAGES = ["docs/training.md", "docs/serving.md"]
MARKS = dict.fromkeys(["docs/recommending.md", "docs/coming-from.md"], (pytest.mark.slow, pytest.mark.extended))
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=MARKS.get(page, ())) for page in PAGES if blocks(page, "python")]
)
def test_examples(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(blocks(page, "python")), page, "exec", dont_inherit=True),
        {"spark": spark, "__name__": __name__},
    )


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("page", COMMAND_PAGES)
def test_commands(page, spark, tmp_path):
    """Run the `sh` blocks. Commands that install, or need YARN or Kubernetes, are in `bash` blocks."""
    for name in ("clicks.csv", "today.csv"):
        pyarrow.csv.write_csv(click_table().rename_columns({"row": "request_id"}), tmp_path / name)
    environment = child_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", MASTER="local[2]")
    script = "".join(blocks(page, "sh"))
    done = subprocess.run(["bash", "-eu", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert all((tmp_path / out).exists() for out in re.findall(r"--out (\S+)", script)) and "--out" in script


def test_every_sh_block_is_on_a_page_whose_commands_run():
    tested = {block for page in COMMAND_PAGES for block in blocks(page, "sh")}
    assert {block for page in PAGES for block in blocks(page, "sh")} == tested


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            path = (ROOT / page).parent / target if target else ROOT / page
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert path.exists() and (not anchor or anchor in anchors), (page, target, anchor)


@pytest.mark.parametrize("package", [bridge, bridge.features, models, jobs, callbacks, ml])
def test_every_public_name_has_a_docstring_of_its_own(package):
    for name in package.__all__:
        thing = getattr(package, name)
        assert thing.__doc__ and not thing.__doc__.startswith(f"{name}("), name


@pytest.mark.parametrize("package", [bridge, bridge.features, models, jobs, callbacks, ml])
def test_the_api_page_has_every_public_name_and_each_functions_parameters(package):
    text = section("docs/api.md", f"`{package.__name__}`")
    tables = "".join(re.findall(r"^\| name \|.*\n(?:\|.*\n)+", text, re.MULTILINE))
    signatures = dict(re.findall(r"^\| `(\w+)([^`]*)` \|", tables, re.MULTILINE))
    assert sorted(signatures) == sorted(package.__all__)
    for name, signature in signatures.items():
        thing = getattr(package, name)
        if inspect.isfunction(thing):
            shown = re.findall(r"[( *]([a-z]\w*)", signature)
            assert shown == list(inspect.signature(thing).parameters), name


@pytest.mark.parametrize("name", [name for name, thing in surface.public_things() if not surface.is_error(thing)])
def test_every_public_name_has_examples_that_run(name, request, tmp_path, monkeypatch):
    """The examples of a class's methods continue that of the class."""
    thing = dict(surface.public_things())[name]
    members = surface.members(thing) if inspect.isclass(thing) else {}
    methods = [getattr(thing, member) for member, parameters in members.items() if parameters is not None]
    docstring = "\n\n".join(inspect.getdoc(documented) or "" for documented in (thing, *methods))
    names = {"bridge": bridge, "features": bridge.features, "models": models, "jobs": jobs}
    names |= {"jax": jax, "np": numpy, "pa": pyarrow}
    if "spark." in docstring or "(spark," in docstring:
        names["spark"] = request.getfixturevalue("spark")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[] if path.name < "2" else pytest.mark.extended)
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_shows_a_picture(path, spark, tmp_path):
    import nbclient
    import nbformat

    stored = nbformat.read(path, 4)
    fresh = nbclient.NotebookClient(copy.deepcopy(stored), timeout=600).execute(
        env=child_environment(TMPDIR=str(tmp_path))
    )
    for book in (stored, fresh):
        kinds = {kind for cell in book.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
        assert {"image/png", "text/html"} <= kinds


@pytest.mark.parametrize("title", ["data", "split", "model", "optimizer", "train"])
def test_the_config_page_has_every_key_with_its_default(title):
    """A default is a TOML value in backticks. Any other cell stands for a key that is unset by default."""
    cells = first_two_columns(section("docs/config.md", f"`[{title}]`"))
    shown = dict.fromkeys(cells)
    for key, cell in cells.items():
        if cell.startswith("`"):
            shown |= tomllib.loads(f"{key} = {cell.strip('`')}")
    assert shown == read_config().tables[title]


def test_the_example_config_is_valid():
    config = read_config(tomllib.loads(*blocks("docs/config.md", "toml")))
    assert list(config.features) == ["price", "user"]


def test_the_defaults_for_events_are_the_real_ones():
    shown = tomllib.loads(blocks("docs/recommending.md", "toml")[0])
    columns = {key: shown["data"]["events"][key] for key in ("user", "item", "time")}
    default = read_config({"data": {"events": columns}})
    assert shown["train"].pop("monitor") == with_static_defaults(default).train.monitor
    assert read_config(shown).tables == default.tables


def test_the_optimizers_default_rates_are_the_real_ones():
    rates = first_two_columns(section("docs/training.md", "Optimizers"))
    assert len(rates) == 10
    for name, rate in rates.items():
        config = with_static_defaults(read_config({"optimizer": {"name": name}}))
        assert config.optimizer.learning_rate == float(rate), name


@pytest.mark.slow
def test_the_jvm_reads_a_byte_tensor(spark, tmp_path):
    java = Path(os.environ["JAVA_HOME"], "bin", "java")
    if not java.with_name("javac").exists():
        pytest.skip("needs a Java compiler")
    (tmp_path / "ReadImages.java").write_text(*blocks("docs/datasets.md", "java"))
    (tmp_path / "images").symlink_to(ROOT / "tests" / "fixtures" / "dataset-1")
    (command,) = re.findall(r"^java .*", (ROOT / "docs/datasets.md").read_text(), re.MULTILINE)
    environment = {"SPARK_HOME": str(Path(pyspark.__file__).parent), "PATH": str(java.parent)}
    assert (
        subprocess.check_output(command, shell=True, cwd=tmp_path, env=environment, text=True)
        == "[0, 1, 2, 3]\n[4, 5, 6, 7]\n"
    )
