"""The rows of one or several stored datasets."""

from __future__ import annotations

from collections.abc import Sequence

from ..._base.cache import Cache
from ..._convert.layout import Arrays, Outlier, Output
from ..concatenation import Member, join
from ..reader import Reader
from .view import Request, View


class Stored(View):
    """The rows of `members`, one after another. Remote files are read through `cache`."""

    def __init__(self, members: Sequence[Member], cache: Cache) -> None:
        self.members = members
        self.cache = cache
        self._manifest = members[0].manifest
        self.shown = members[0].folder.shown
        if len(members) > 1:
            self._manifest, members = join(members)
            self.shown += f" and {len(members) - 1} more"
        self._layout = self._manifest.layout
        self._reader = Reader(members, self._manifest, cache)
        self.size = int(self._reader.starts[-1])

    def __reduce__(self) -> tuple[object, ...]:
        return Stored, (self.members, self.cache)

    def read(self, request: Request) -> Arrays:
        return self._layout.assemble(self._reader.read(request.rows), request.keys)

    @property
    def digest(self) -> str:
        return self._manifest.digest

    @property
    def ragged_outputs(self) -> Sequence[Output]:
        return self._layout.ragged_outputs

    def verify(self) -> None:
        for number in range(len(self._manifest.files)):
            self._reader.load(number, fresh=True)

    def outlier(self) -> Outlier | None:
        stored_bytes = sum(file.bytes for file in self._manifest.files)
        return self._layout.outlier(stored_bytes / max(self.size, 1))
