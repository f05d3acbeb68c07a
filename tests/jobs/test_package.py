"""The package as users install it."""

import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from clicks import tensorspan
from packaging.requirements import Requirement
from servers import bare_python
from support import child_environment, run_python

from tensorspan import jobs

ROOT = Path(__file__).parents[2]
BASE = ("numpy", "pyarrow", "tqdm", "filelock", "xxhash", "zlib_ng", "tensorspan", "__editable__")
BASE += ("charset_normalizer", "filetype", "msgspec")


def test_importing_the_bridge_and_asking_for_help_load_nothing_heavy():
    code = """
        import contextlib, sys, tensorspan.bridge
        from tensorspan.jobs._cli import main
        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        print(sys.modules.keys() & {"jax", "pyspark", "pandas", "IPython"})
    """
    printed = run_python(code).stdout
    assert "examples:\n  tensorspan train" in printed and printed.endswith("set()\n")


def test_only_the_spark_extra_asks_for_pyspark_and_a_clusters_version_suits_it():
    for extra in ("", "train", "cuda", "tpu", "spark"):
        wanted = [Requirement(line) for line in metadata.requires("tensorspan")]
        wanted = {r.name: r for r in wanted if not r.marker or r.marker.evaluate({"extra": extra})}
        assert ("pyspark" in wanted) == (extra == "spark") and ("jax" in wanted) == (extra not in ("", "spark"))
    assert all(version in wanted["pyspark"].specifier for version in ("3.5.1", "3.5.5+amzn.1", "4.0.0"))


def test_the_base_install_converts_and_names_a_missing_extra(tmp_path):
    python = bare_python(tmp_path / "python", lambda name: name.startswith(BASE) or "__mypyc" in name)
    code = """
import pyarrow
from tensorspan import bridge
table = pyarrow.table({"x": [1, 2]})
print(bridge.to_numpy(table)["x"])
for attempt in (lambda: bridge.to_jax(table), lambda: __import__("tensorspan.models")):
    try:
        attempt()
    except ImportError as error:
        print(error)
"""
    printed = subprocess.check_output([python, "-c", code], text=True, cwd=tmp_path)
    assert printed.startswith("[1 2]") and printed.count("pip install 'tensorspan[train]'") == 2
    (tmp_path / "in.csv").write_text("x,y\n1,0\n")
    for command, extra in (("train", "train"), ("prepare", "spark")):
        done = tensorspan(command, "in.csv", "--label=y", "--out=out", python=python, cwd=tmp_path)
        assert done.returncode == 2 and f"pip install 'tensorspan[{extra}]'" in done.stderr


@pytest.mark.slow
def test_a_fresh_install_trains_from_another_folder(trained, tmp_path):
    source, quiet = tmp_path / "source", {"check": True, "stdout": subprocess.DEVNULL, "env": child_environment()}
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source], **quiet)
    (wheel,) = tmp_path.glob("*.whl")
    expected = [path for name in ("bridge", "models", "jobs") for path in (source / name).rglob("*") if path.is_file()]
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("tensorspan/")}
    assert shipped == {f"tensorspan/{path.relative_to(source)}" for path in expected}
    assert {f"tensorspan/{name}/py.typed" for name in ("bridge", "models", "jobs")} <= shipped
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--no-compile", f"{wheel}[train]"], **quiet)
    shutil.rmtree(source)
    command = tmp_path / "env/bin/tensorspan"
    assert (
        subprocess.check_output([command, "--version"], text=True) == f"tensorspan {metadata.version('tensorspan')}\n"
    )
    subprocess.run([command, "train", trained / "run" / "data", "--out", "run"], cwd=tmp_path, **quiet)
    assert jobs.load(tmp_path / "run").metrics["test"]["auc"] > 0.7
    shutil.rmtree(tmp_path / "env")
