"""A checkpoint's files: its arrays as safetensors, large ones in parts, and then a JSON file that makes them count."""

from __future__ import annotations

import re
from typing import Any, TypedDict

from tensorspan.bridge._base.storage import Folder

from . import migrate

FORMAT = "tensorspan.checkpoint"
VERSION = 2


class Parts(TypedDict):
    """An array that is cut into files of `rows` consecutive rows."""

    array: str
    dtype: str
    shape: list[int]
    rows: int
    sha256: list[str]


def name_of(steps: int) -> str:
    return f"step-{steps:012}"


def saved_steps(folder: Folder) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"step-(\d{12})\.json", entry.base_name) for entry in folder.list())
    return sorted((int(match[1]) for match in found if match), reverse=True)


def read_description(folder: Folder, steps: int) -> dict[str, Any]:
    return migrate.checkpoint(folder.read_json(f"{name_of(steps)}.json", FORMAT, VERSION))


def part_name(steps: int, array: int, number: int) -> str:
    return f"{name_of(steps)}.part-{array}-{number}.safetensors"


def files_of(steps: int, description: dict[str, Any]) -> dict[str, str]:
    """Each file of arrays and its SHA-256, the main one first."""
    files = {f"{name_of(steps)}.safetensors": description["arrays_sha256"]}
    for array, parts in enumerate(description["parts"]):
        files |= {part_name(steps, array, number): checksum for number, checksum in enumerate(parts["sha256"])}
    return files
