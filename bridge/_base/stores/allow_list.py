"""Refuse those of a connector's settings that we neither follow nor know to be harmless."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..errors import DatasetError
from .hadoop import Settings, unsupported_setting_message

UNKNOWN = "Unset it, or give a URI with ?options, which takes nothing from Hadoop's settings."


@dataclass(frozen=True)
class AllowList:
    """All names are patterns, without the connector's prefix.

    `allowed` has, with spaces between, the settings that we follow and those that change only how Hadoop's client
    works. `refused` and `refused_for_writing` have advice for settings that we know and can't follow. Any other
    setting is refused too.
    """

    allowed: str
    refused: Mapping[str, str]
    refused_for_writing: Mapping[str, str]

    def check(self, settings: Settings, full_names: Mapping[str, str], is_met: Callable[[str], bool]) -> str:
        """Raise if reading is refused. Otherwise return the reason why writing is, or nothing.

        `full_names` has the settings that apply, by their short names. `is_met` says of a short name whether its
        value asks only for what we do anyway.
        """
        unwritable = ""
        for name, full_name in sorted(full_names.items()):
            if _matching(name, self.allowed.split()):
                continue
            is_off = (settings.unless_ignored(full_name) or "false").lower() == "false"
            if is_off or is_met(name):
                continue
            if pattern := _matching(name, self.refused_for_writing):
                unwritable = unwritable or unsupported_setting_message(full_name, self.refused_for_writing[pattern])
            else:
                raise DatasetError(
                    unsupported_setting_message(full_name, self.refused.get(_matching(name, self.refused), UNKNOWN))
                )
        return unwritable


def _matching(name: str, patterns: Iterable[str]) -> str:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), "")
