"""Refuse the settings of a Hadoop connector that tensorspan neither follows nor knows to be harmless."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..errors import DatasetError
from .hadoop import Settings, unsupported_setting_message

UNKNOWN = "Unset it, or give a URI with ?options, which takes nothing from Hadoop's settings."


@dataclass(frozen=True)
class AllowList:
    """The rules for one connector's settings. All names are glob patterns, without the connector's prefix.

    `allowed` lists, separated by whitespace, the settings that tensorspan follows and those that only tune Hadoop's
    client. `refused` and `refused_for_writing` map known settings that it can't follow to advice for the user. Any
    other setting is refused too.
    """

    allowed: str
    refused: Mapping[str, str]
    refused_for_writing: Mapping[str, str]

    def check(self, settings: Settings, full_names: Mapping[str, str], is_satisfied: Callable[[str], bool]) -> str:
        """Raise `DatasetError` if reading is refused. Return the reason why writing is refused, or an empty string.

        `full_names` maps the short name of each setting that applies to its full name. `is_satisfied(short_name)` says
        whether the setting's value asks only for what tensorspan does anyway.
        """
        unwritable = ""
        for name, full_name in sorted(full_names.items()):
            if _matching(name, self.allowed.split()):
                continue
            is_off = (settings.unless_ignored(full_name) or "false").lower() == "false"
            if is_off or is_satisfied(name):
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
