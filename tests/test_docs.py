"""The manual's examples run."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pyspark
import pytest

from tensorspan.jobs._config import read_config

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/conversion.md", "docs/datasets.md", "docs/features.md", "docs/training.md"]
)
def test_examples(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert blocks(page, "python")
    exec(
        compile("\n".join(blocks(page, "python")), page, "exec", dont_inherit=True),
        {"spark": spark, "__name__": __name__},
    )


def test_the_config_shows_the_real_defaults():
    shown, default = read_config(tomllib.loads(*blocks("docs/training.md", "toml"))), read_config()
    assert (shown.model, shown.train, shown.split.shares, shown.optimizer.rate) == (
        default.model,
        default.train,
        default.split.shares,
        default.optimizer.rate,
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
