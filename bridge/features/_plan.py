"""Plan how a few records are encoded, so that a request costs a few NumPy calls for each kind, not for each feature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._arrow.dictionary import DictionaryColumn
from ._column_types import ColumnRule
from ._kinds.base import Encoder, Feature, Fitted, Input, values_of
from ._plain_cells import MISSING, cell_reader, read_nothing
from ._records import Record

# Reads these columns of the records through Arrow and the columns' rules, and returns every input that they supply.
ArrowReader = Callable[[Sequence[Record], Sequence[str]], Mapping[Input, DictionaryColumn]]


class Stack(NamedTuple):
    """Features that one call of `feature._mapped` computes, from these `slots` of the numbers or the keys."""

    names: list[str]
    feature: Feature
    fitted: Fitted
    slots: np.ndarray


class Plan:
    """The elementwise features among `names`, in stacks. The `others` are encoded one by one, as usual.

    The records are read into a matrix of numbers and one of keys. Both have a slot for each column, and one for each
    part of a time.
    """

    def __init__(self, encoder: Encoder, rules: Mapping[str, ColumnRule], names: Sequence[str]) -> None:
        elementwise = [name for name in names if encoder.features[name]._is_elementwise(name, encoder)]
        self.others = [name for name in names if not encoder.features[name]._is_elementwise(name, encoder)]

        slots = list(dict.fromkeys((input.column, input.part) for input in encoder.inputs(names)))
        positions = {slot: position for position, slot in enumerate(slots)}
        self._slots = {input: positions[input.column, input.part] for input in encoder.inputs(elementwise)}
        need_arrow = {input.column for input in encoder.inputs(self.others)} | {
            column for column, part in slots if part
        }
        self._readers = [
            (column, read_nothing if column in need_arrow else cell_reader(rules[column])) for column, _ in slots
        ]
        self._stacks = [self._stack(encoder, group) for group in stackable(encoder, elementwise)]

    def _stack(self, encoder: Encoder, names: list[str]) -> Stack:
        feature = encoder.features[encoder.owner(names[0])]
        states = [encoder.fitted.get(encoder.owner(name)) for name in names]
        fitted = states[0] if feature._stack_key(states[0]) is None else feature._stacked(states)
        return Stack(names, feature, fitted, np.array([self._slots[encoder.inputs_of(name)[0]] for name in names]))

    def encode(
        self, records: Sequence[Record], read_by_arrow: ArrowReader | None
    ) -> tuple[dict[str, np.ndarray], Mapping[Input, DictionaryColumn]]:
        """Compute the elementwise features. Also return the inputs that Arrow read, among them those of `others`."""
        if not self._readers:
            return {}, {}
        cells = [read(record[column]) for record in records for column, read in self._readers]
        given: Mapping[Input, DictionaryColumn] = {}
        if None in cells:
            assert read_by_arrow is not None
            columns = (self._readers[index % len(self._readers)][0] for index, cell in enumerate(cells) if not cell)
            given = read_by_arrow(records, list(dict.fromkeys(columns)))
            cells = [cell or MISSING for cell in cells]
        numbers, keys = zip(*cells, strict=True)
        shape = len(records), -1
        matrices = {"number": np.array(numbers, float).reshape(shape), "key": np.array(keys, np.uint64).reshape(shape)}
        for input in given.keys() & self._slots.keys():
            matrices[input.form][:, self._slots[input]] = values_of(given[input].rows(), input.form)

        features: dict[str, np.ndarray] = {}
        for names, feature, fitted, slots in self._stacks:
            results = feature._mapped(fitted, matrices[feature._reads].take(slots, axis=1))
            features.update(zip(names, np.ascontiguousarray(results.T), strict=True))
        return features, given


def stackable(encoder: Encoder, names: Sequence[str]) -> list[list[str]]:
    """Group elementwise features into those that can be stacked."""
    groups: dict[object, list[str]] = {}
    for name in names:
        owner = encoder.owner(name)
        feature = encoder.features[owner]
        key = feature._stack_key(encoder.fitted.get(owner))
        groups.setdefault(name if key is None else (type(feature), key), []).append(name)
    return list(groups.values())
