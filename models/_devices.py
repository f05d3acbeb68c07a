"""Run one single-device program on each of several devices.

`shard_map` would be the usual way. But XLA simplifies a program for several devices by other passes than one for
a single device, and the two round differently: a division may become a product with a reciprocal in only one.
So all arithmetic runs in single-device programs, and the one program across devices only moves and adds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from ._lanes import tree_sum


class Devices:
    """An array is `whole` on each device, or `split` between them along its first axis."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices, mesh = list(devices), Mesh(np.array(devices), ("lanes",))
        alone = SingleDeviceSharding(devices[0]) if len(devices) == 1 else None
        self.whole: Sharding = alone or NamedSharding(mesh, PartitionSpec())
        self.split: Sharding = alone or NamedSharding(mesh, PartitionSpec("lanes"))
        self._exchange = jax.jit(self._gathered, out_shardings=self.whole)

    def each(self, program: Callable[..., Any], result: Sharding, *arguments: Any) -> Any:
        """`program` of each device's share of the arguments, put together as `result` says."""
        if len(self._devices) == 1:
            return program(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shares = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
        results = [
            program(*jax.tree.unflatten(structure, [share[device] for share in shares])) for device in self._devices
        ]

        def joined(*parts: jax.Array) -> jax.Array:
            shape = parts[0].shape if result is self.whole else (len(parts) * len(parts[0]), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, result, list(parts))

        return jax.tree.map(joined, *results)

    def exchange(self, terms: Any, rows: Any) -> tuple[Any, Any]:
        """From split to whole: the devices' `terms` added by `tree_sum`, and their `rows` joined."""
        return (terms, rows) if len(self._devices) == 1 else self._exchange(terms, rows)

    def _gathered(self, terms: Any, rows: Any) -> tuple[Any, Any]:
        return jax.tree.map(tree_sum, jax.lax.with_sharding_constraint(terms, self.whole)), rows
