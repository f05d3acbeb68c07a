"""Print each lower bound of pyproject.toml as a pin, for `pip install -c`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    print(*(requirement.replace(">=", "==") for requirement in group if ">=" in requirement), sep="\n")
