"""The manual's examples run."""

import copy
import doctest
import inspect
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy
import pyarrow.csv
import pyspark
import pytest
import surface
from clicks import click_table
from support import child_environment

from tensorspan import bridge, jobs, models
from tensorspan.jobs import callbacks, ml
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._training.defaults import with_static_defaults

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(blocks(page, "python")), page, "exec", dont_inherit=True),
        {"spark": spark, "__name__": __name__},
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/training.md", "docs/clusters.md"])
def test_commands(page, spark, tmp_path):
    """Those that install, or need YARN or Kubernetes, are in blocks of another kind."""
    for name in ("clicks.csv", "today.csv"):
        pyarrow.csv.write_csv(click_table().rename_columns({"row": "request_id"}), tmp_path / name)
    environment = child_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", MASTER="local[2]")
    script = "".join(blocks(page, "sh"))
    done = subprocess.run(["bash", "-eu", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert all((tmp_path / out).exists() for out in re.findall(r"--out (\S+)", script)) and "--out" in script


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


EXEMPLIFIED = [name for name, thing in surface.public_things() if inspect.isfunction(thing)]


@pytest.mark.parametrize("name", [*EXEMPLIFIED, "tensorspan.models.Trainer"])
def test_every_public_function_has_an_example_that_runs(name, request, tmp_path, monkeypatch):
    docstring = dict(surface.public_things())[name].__doc__
    names = {"bridge": bridge, "features": bridge.features, "models": models, "jobs": jobs}
    names |= {"jax": jax, "np": numpy, "pa": pyarrow}
    if "spark." in docstring or "(spark," in docstring:
        names["spark"] = request.getfixturevalue("spark")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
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


def test_the_config_shows_the_real_defaults():
    shown, default = read_config(tomllib.loads(*blocks("docs/training.md", "toml"))), read_config()
    assert (shown.model, shown.train, shown.split.shares, shown.optimizer.learning_rate) == (
        default.model,
        default.train,
        default.split.shares,
        with_static_defaults(default).optimizer.learning_rate,
    )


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
