"""The two files of a checkpoint: its arrays as safetensors, and then a JSON file that makes them count."""

from __future__ import annotations

import re
from typing import Any

from tensorspan.bridge._base.storage import Folder

FORMAT = "tensorspan.checkpoint"
VERSION = 1


def name_of(steps: int) -> str:
    return f"step-{steps:012}"


def saved_steps(folder: Folder) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"step-(\d{12})\.json", entry.base_name) for entry in folder.list())
    return sorted((int(match[1]) for match in found if match), reverse=True)


def read_description(folder: Folder, steps: int) -> dict[str, Any]:
    return folder.read_json(f"{name_of(steps)}.json", FORMAT, VERSION)


def read_arrays(folder: Folder, steps: int) -> bytes:
    return folder.read_checked(f"{name_of(steps)}.safetensors", read_description(folder, steps)["arrays_sha256"])
