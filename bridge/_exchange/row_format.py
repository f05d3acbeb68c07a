"""Pack converted columns into as few bytes a row as their types allow, since Spark's shuffle costs by the byte."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from .._arrow.ragged import Part, Ragged, Stacked
from .rows import pack_rows, unpack_rows


class RowFormat:
    """Packs columns like `templates`: fixed-size ones as the `fields` of a structured array, and lists as payloads.

    `id_counts` is given for the templates, by index, that are matrices of ids. It has the number of ids in each column
    of the matrix. Ids are packed in the narrowest type that holds them.
    """

    def __init__(self, templates: Sequence[Ragged], id_counts: Mapping[int, Sequence[int]]) -> None:
        self._templates = templates
        self._lists = [index for index, template in enumerate(templates) if template.offsets]
        self._narrowed = {index: _group_by_narrowest_type(counts) for index, counts in id_counts.items()}
        self._plain = [index for index in range(len(templates)) if index not in (*self._lists, *self._narrowed)]
        self.fields = [(f"c{index}", templates[index].dtype, templates[index].shape[1:]) for index in self._plain]
        for index, groups in self._narrowed.items():
            self.fields += [(f"c{index}_{dtype}", dtype, (len(members),)) for dtype, members in groups.items()]

    def pack(self, columns: Sequence[Part], rows: np.ndarray) -> pa.Array | None:
        """Fill the `fields` of `rows`, and return the payloads, if there are lists."""
        for index in self._plain:
            columns[index].write_values(rows[f"c{index}"])
        for index, groups in self._narrowed.items():
            matrix = columns[index]
            assert isinstance(matrix, Stacked)
            for dtype, members in groups.items():
                ids = tuple(matrix.columns[member] for member in members)
                assert all(column.min() >= 0 and column.max() <= np.iinfo(dtype).max for column in ids)
                Stacked(ids).write_values(rows[f"c{index}_{dtype}"])
        return pack_rows([columns[index] for index in self._lists]) if self._lists else None

    def unpack(self, rows: np.ndarray, payloads: pa.Array | None) -> list[Ragged]:
        columns = {index: Ragged(np.ascontiguousarray(rows[f"c{index}"])) for index in self._plain}
        for index, groups in self._narrowed.items():
            fields = [rows[f"c{index}_{dtype}"] for dtype in groups]
            in_group_order = np.concatenate(fields, axis=1, dtype=self._templates[index].dtype)
            members = np.concatenate(list(groups.values()))
            columns[index] = Ragged(in_group_order.take(np.argsort(members), axis=1))
        if self._lists:
            lists = unpack_rows(payloads, [self._templates[index] for index in self._lists])
            columns.update(zip(self._lists, lists, strict=True))
        return [columns[index] for index in range(len(self._templates))]


def _group_by_narrowest_type(id_counts: Sequence[int]) -> dict[np.dtype, list[int]]:
    groups: dict[np.dtype, list[int]] = {}
    for member, count in enumerate(id_counts):
        groups.setdefault(np.min_scalar_type(count - 1), []).append(member)
    return groups
