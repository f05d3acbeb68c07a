"""The rows of several views, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._arrow.ragged import offsets_of
from ..._base.errors import DatasetError
from ..._convert.layout import Arrays
from .stored import Stored
from .view import Request, View, digest_of


def chained(views: Sequence[View]) -> View:
    """Concatenate views. Stored ones are read together, as by `open`. Raises `DatasetError` if their keys differ."""
    if len(views) == 1:
        return views[0]
    stored = [view for view in views if isinstance(view, Stored)]
    if len(stored) == len(views):
        largest_cache = max((view.cache for view in stored), key=lambda cache: cache.size)
        return Stored([member for view in stored for member in view.members], largest_cache)
    return _Chain(views)


class _Chain(View):
    """Views whose arrays have equal dtypes and shapes. Each is read by itself."""

    def __init__(self, views: Sequence[View]) -> None:
        self.parents = views
        self.shown = f"{views[0].shown} and {len(views) - 1} more"
        self._starts = offsets_of(np.array([view.size for view in views]))
        self.size = int(self._starts[-1])
        self._no_rows = views[0].no_rows()
        first_forms = _forms(views[0])
        for view in views[1:]:
            forms = _forms(view)
            for key in first_forms | forms:
                if first_forms.get(key) != forms.get(key):
                    raise DatasetError(
                        f"{key!r} is {first_forms.get(key, 'missing')} in {views[0].shown}, and "
                        f"{forms.get(key, 'missing')} in {view.shown}. Give both the same keys, dtypes and shapes."
                    )

    def read(self, request: Request) -> Arrays:
        keys = [key for key in self._no_rows if request.keys is None or key in request.keys]
        arrays = {key: _with_rows(self._no_rows[key], len(request.rows)) for key in keys}
        owners = np.searchsorted(self._starts, request.rows, "right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            rows = request.rows[places] - self._starts[owner]
            part = self.parents[owner].read(request._replace(rows=rows, slots=request.slots[places]))
            for key in keys:
                arrays[key][places] = part[key]
        return arrays

    @property
    def digest(self) -> str:
        return digest_of(*(view.digest for view in self.parents))


def _forms(view: View) -> dict[str, str]:
    forms = {key: f"{array.dtype} {array.shape[1:]} a row" for key, array in view.no_rows().items()}
    return forms | {output.name: "ragged" for output in view.ragged_outputs}


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.empty((rows, *array.shape[1:]), array.dtype)
