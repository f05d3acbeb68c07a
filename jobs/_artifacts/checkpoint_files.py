"""Name and list a checkpoint's files.

The arrays are stored as safetensors, large ones in several parts. A JSON description is written last, and a checkpoint
counts only once that exists.
"""

from __future__ import annotations

import re
from typing import Any, TypedDict

from tensorspan.bridge._base.storage import Folder

from . import migrate

FORMAT = "tensorspan.checkpoint"
VERSION = 2


class Parts(TypedDict):
    """Describes an array that is stored as several files, each with `rows` consecutive rows."""

    array: str
    dtype: str
    shape: list[int]
    rows: int
    sha256: list[str]


def name_of(steps: int) -> str:
    return f"step-{steps:012}"


def saved_steps(folder: Folder) -> list[int]:
    """Return the step counts of the complete checkpoints in a folder, newest first."""
    matches = (re.fullmatch(r"step-(\d{12})\.json", entry.base_name) for entry in folder.list())
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def read_description(folder: Folder, steps: int) -> dict[str, Any]:
    return migrate.checkpoint(folder.read_json(f"{name_of(steps)}.json", FORMAT, VERSION))


def part_name(steps: int, array: int, number: int) -> str:
    return f"{name_of(steps)}.part-{array}-{number}.safetensors"


def files_of(steps: int, description: dict[str, Any]) -> dict[str, str]:
    """Return the SHA-256 of each of a checkpoint's array files by name, with the main file first."""
    files = {f"{name_of(steps)}.safetensors": description["arrays_sha256"]}
    for array, parts in enumerate(description["parts"]):
        files |= {part_name(steps, array, number): checksum for number, checksum in enumerate(parts["sha256"])}
    return files
