"""Run one single-device program on each of several devices, which may belong to several processes.

`shard_map` would be the usual way. But XLA simplifies multi-device and single-device programs with different passes, so
the two round differently: a division may become a multiplication by the reciprocal in only one of them. All arithmetic
therefore runs in single-device programs, and the multi-device programs only move and add.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .._nn.types import Array, PyTree, Tree
from .lanes import tree_sum

AXIS = "lanes"


class Devices:
    """The devices of a training job, and the collectives between them.

    An array is either `replicated` on this process's devices, or `sharded` between them along its first
    axis. Arrays span processes only during a collective, because wrapping each as a global array costs time at every
    step.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        devices = sorted(devices, key=lambda device: device.process_index)
        self.count = len(devices)
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self.local = [device for device in devices if device.process_index == device.client.process_index()]
        self.processes = self.count // len(self.local)
        first = devices.index(self.local[0])
        self.local_indices = range(first, first + len(self.local))  # the global indices of the local devices
        self.are_cpus = self.local[0].platform == "cpu"
        local_mesh = Mesh(np.array(self.local), (AXIS,))
        single_device = jax.device_put(np.int32(0), self.local[0]).sharding if len(self.local) == 1 else None
        self.replicated: Sharding = single_device or NamedSharding(local_mesh, PartitionSpec())
        self.sharded: Sharding = single_device or NamedSharding(local_mesh, PartitionSpec(AXIS))
        self._exchange = self._collective(self._exchanged)
        self._all_to_all = self._collective(self._all_to_all_body, stays_sharded=True)
        self._merge_disjoint = self._collective(lambda tree: jax.tree.map(_only_nonzero, tree))

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.replicated)

    def shard(self, tree: Tree) -> Tree:
        """Split arrays between the local devices.

        On a single CPU device, NumPy arrays stay as they are, since a program takes them faster than `device_put` does.
        """
        return tree if self.are_cpus and len(self.local) == 1 else jax.device_put(tree, self.sharded)

    def shard_globally(self, array: np.ndarray) -> jax.Array:
        """Split an array between the devices of all processes, and return this process's share."""
        per_device = len(array) // self.count
        return jax.device_put(
            array[self.local_indices.start * per_device : self.local_indices.stop * per_device], self.sharded
        )

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding) -> jax.Array:
        """Create zeros that have `shape` on each local device."""
        return self._assemble(sharding, [jnp.zeros(shape, dtype, device=device) for device in self.local])

    def run(self, program: Callable[..., PyTree], result: Sharding | list[Sharding], *arguments: PyTree) -> PyTree:
        """Run `program` on each local device, with that device's share of the arguments.

        `result` is the sharding of the outputs, or a list with a sharding for each leaf.
        """
        if len(self.local) == 1:
            return program(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shares = zip(*map(self.local_shards, leaves), strict=True)
        results = [jax.tree.flatten(program(*jax.tree.unflatten(structure, share))) for share in shares]
        by_leaf = list(zip(*(parts for parts, _ in results), strict=True))
        shardings = result if isinstance(result, list) else [result] * len(by_leaf)
        return jax.tree.unflatten(results[0][1], list(map(self._assemble, shardings, by_leaf)))

    def run_on_host(self, function: Callable[[np.ndarray], Tree], array: Array) -> Tree:
        """Run a NumPy function on each device's share of a split array, and return split results."""
        if len(self.local) == 1:
            return function(np.asarray(array))
        results = map(function, np.split(np.asarray(array), len(self.local)))
        return self.shard(jax.tree.map(lambda *parts: np.concatenate(parts), *results))

    def exchange(self, terms: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
        """All-reduce `terms`, each `(1, ...)` on a device, in the order of `tree_sum`, and all-gather `rows`.

        The inputs are split, and the results are replicated.
        """
        return (terms, rows) if self.count == 1 else self._exchange((terms, rows))

    def all_to_all(self, tree: Tree) -> Tree:
        """Run an all-to-all: each device sends a slice of its arrays to each device, and concatenates what it gets."""
        return self._all_to_all(tree)

    def merge_disjoint(self, tree: Tree) -> Tree:
        """Merge split arrays into replicated ones. At each position, all devices but one must hold zero bits."""
        return self._merge_disjoint(tree)

    def local_shards(self, array: jax.Array) -> list[jax.Array]:
        """Return the array's shard on each local device."""
        if len(self.local) == 1:
            return [array]
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return [by_device[device] for device in self.local]

    def _assemble(self, sharding: Sharding, parts: Sequence[jax.Array]) -> jax.Array:
        """Assemble one array from a shard on each device of `sharding`."""
        count = len(sharding.device_set)
        if count == 1:
            return parts[0]
        shape = parts[0].shape if sharding is self.replicated else (count * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    def _collective(
        self, function: Callable[[PyTree], PyTree], stays_sharded: bool = False
    ) -> Callable[[PyTree], PyTree]:
        """Compile `function` as a collective over all devices, which takes and returns this process's arrays."""
        in_spec = PartitionSpec(AXIS)
        out_spec = in_spec if stays_sharded else PartitionSpec()
        mapped = jax.shard_map(function, mesh=self._mesh, in_specs=in_spec, out_specs=out_spec, check_vma=False)
        program = jax.jit(mapped, out_shardings=NamedSharding(self._mesh, out_spec))
        everywhere = NamedSharding(self._mesh, in_spec)

        def across_processes(tree: Tree) -> Tree:
            placed = jax.tree.map(lambda x: jax.device_put(x, self.sharded) if isinstance(x, np.ndarray) else x, tree)
            results = program(jax.tree.map(lambda x: self._assemble(everywhere, self.local_shards(x)), placed))
            if len(self.local) == 1:
                return jax.tree.map(lambda x: x.addressable_data(0), results)
            return jax.tree.map(
                lambda x: self._assemble(self.sharded if stays_sharded else self.replicated, self.local_shards(x)),
                results,
            )

        return program if self.processes == 1 else across_processes

    def _exchanged(self, given: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        rows = jax.tree.map(lambda x: jax.lax.all_gather(x, AXIS, tiled=True), given[1])
        return _by_dtype(self._sum_across_devices, given[0]), rows

    def _sum_across_devices(self, terms: list[jax.Array]) -> list[jax.Array]:
        """Sum `terms` across devices. Each device sums one slice, so its traffic doesn't grow with their number."""
        flat = jnp.concatenate([term.ravel() for term in terms])
        slices = jnp.pad(flat, (0, -len(flat) % self.count)).reshape(self.count, -1)
        total = jax.lax.all_gather(tree_sum(jax.lax.all_to_all(slices, AXIS, 0, 0))[0], AXIS, tiled=True)
        parts = jnp.split(total, np.cumsum([term.size for term in terms]))
        return [part.reshape(term.shape) for part, term in zip(parts, terms, strict=False)]

    def _all_to_all_body(self, tree: Tree) -> Tree:
        def swapped(arrays: list[jax.Array]) -> list[jax.Array]:
            messages = jnp.concatenate([array.reshape(self.count, -1) for array in arrays], axis=1)
            ends = np.cumsum([array.size // self.count for array in arrays])
            parts = jnp.split(jax.lax.all_to_all(messages, AXIS, 0, 0), ends, axis=1)
            return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=False)]

        return _by_dtype(swapped, tree)


def _by_dtype(function: Callable[[list[jax.Array]], list[jax.Array]], tree: Tree) -> Tree:
    """Apply `function` to all leaves of each dtype at once, so that they travel as one message."""
    leaves, structure = jax.tree.flatten(tree)
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        indices = [index for index, leaf in enumerate(leaves) if leaf.dtype == dtype]
        for index, result in zip(indices, function([leaves[index] for index in indices]), strict=True):
            leaves[index] = result
    return jax.tree.unflatten(structure, leaves)


def _only_nonzero(x: jax.Array) -> jax.Array:
    # The values are added as integers, because adding floats would turn -0 into 0.
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.psum(bits, AXIS), x.dtype)
