"""lower_bounds.py [NAME==VERSION ...]: print each lower bound of pyproject.toml as a pin, or the pin given for it."""

import sys
from pathlib import Path

import tomllib

given = {pin.partition("==")[0]: pin for pin in sys.argv[1:]}
project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        name, is_bounded, version = requirement.partition(">=")
        if is_bounded:
            print(given.get(name, f"{name}=={version}"))
