"""Run one single-device program on each of several devices, which may belong to several processes.

`shard_map` would be the usual way. But XLA simplifies multi-device and single-device programs with different passes, so
the two round differently: a division may become a multiplication by the reciprocal in only one of them. All arithmetic
therefore runs in single-device programs, and the multi-device programs only move and add.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .._nn.types import Array, PyTree, Tree
from .lanes import tree_sum

AXIS = "lanes"


class Devices:
    """The devices of a training job, and the collectives between them.

    An array is either `replicated` on this process's devices, or `sharded` between them along its first axis. Arrays
    span processes only during a collective, because wrapping each as a global array costs time at every step.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        devices = sorted(devices, key=lambda device: device.process_index)
        self.count = len(devices)
        self.local = [device for device in devices if device.process_index == device.client.process_index()]
        self.processes = self.count // len(self.local)
        first = devices.index(self.local[0])
        self.local_indices = range(first, first + len(self.local))  # among the devices of all processes
        self.are_cpus = self.local[0].platform == "cpu"

        self.replicated: Sharding
        self.sharded: Sharding
        if len(self.local) == 1:
            self.replicated = self.sharded = jax.device_put(np.int32(0), self.local[0]).sharding
        else:
            local_mesh = Mesh(np.array(self.local), (AXIS,))
            self.replicated = NamedSharding(local_mesh, PartitionSpec())
            self.sharded = NamedSharding(local_mesh, PartitionSpec(AXIS))

        self._mesh = Mesh(np.array(devices), (AXIS,))
        self._all_reduce = self._collective(functools.partial(_by_dtype, _all_reduce))
        self._all_gather = self._collective(functools.partial(jax.tree.map, _all_gather))
        self._all_to_all = self._collective(functools.partial(_by_dtype, _all_to_all), stays_sharded=True)
        self._merge_disjoint = self._collective(functools.partial(jax.tree.map, _merge_disjoint))

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.replicated)

    def shard(self, tree: Tree) -> Tree:
        """Split arrays between the local devices.

        On a single CPU device, NumPy arrays stay as they are, since a program takes them faster than `device_put` does.
        """
        if self.are_cpus and len(self.local) == 1:
            return tree
        return jax.device_put(tree, self.sharded)

    def shard_globally(self, array: np.ndarray) -> jax.Array:
        """Split an array between the devices of all processes, and return this process's share."""
        per_device = len(array) // self.count
        start = self.local_indices.start * per_device
        stop = self.local_indices.stop * per_device
        return jax.device_put(array[start:stop], self.sharded)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding) -> jax.Array:
        """Create zeros that have `shape` on each local device."""
        return self._assemble(sharding, [jnp.zeros(shape, dtype, device=device) for device in self.local])

    def run(
        self,
        program: Callable[..., PyTree],
        out_sharding: Sharding | list[Sharding],
        *arguments: PyTree,
        **options: Any,
    ) -> PyTree:
        """Run `program` on each local device, with that device's shard of the `arguments`, and with the same `options`.

        `out_sharding` applies to all outputs, or is a list with an entry for each leaf of the output.
        """
        if len(self.local) == 1:
            return program(*arguments, **options)
        leaves, structure = jax.tree.flatten(arguments)
        outputs = []
        for device_leaves in zip(*map(self.local_shards, leaves), strict=True):
            outputs.append(program(*jax.tree.unflatten(structure, device_leaves), **options))

        shards_by_leaf = list(zip(*map(jax.tree.leaves, outputs), strict=True))
        shardings = out_sharding if isinstance(out_sharding, list) else [out_sharding] * len(shards_by_leaf)
        assembled = map(self._assemble, shardings, shards_by_leaf)
        return jax.tree.unflatten(jax.tree.structure(outputs[0]), assembled)

    def run_on_host(self, function: Callable[..., Tree], array: Array, **options: Any) -> Tree:
        """Run a NumPy function on each device's shard of an array, and return sharded results."""
        if len(self.local) == 1:
            return function(np.asarray(array), **options)
        results = [function(shard, **options) for shard in np.split(np.asarray(array), len(self.local))]
        return self.shard(jax.tree.map(lambda *shards: np.concatenate(shards), *results))

    def all_reduce(self, tree: Tree) -> Tree:
        """Sum arrays that are `(1, ...)` on each device, in the order of `tree_sum`. The sums are replicated."""
        return tree if self.count == 1 else self._all_reduce(tree)

    def all_gather(self, tree: Tree) -> Tree:
        """Concatenate the shards of all devices. The results are replicated."""
        return tree if self.count == 1 else self._all_gather(tree)

    def all_to_all(self, tree: Tree) -> Tree:
        """Have each device send a slice of its arrays to each device, and concatenate the slices that it receives."""
        return self._all_to_all(tree)

    def merge_disjoint(self, tree: Tree) -> Tree:
        """Merge sharded arrays into replicated ones. At each position, all devices but one must hold zero bits."""
        return self._merge_disjoint(tree)

    def local_shards(self, array: jax.Array) -> list[jax.Array]:
        """Return the array's shard on each local device."""
        if len(self.local) == 1:
            return [array]
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return [by_device[device] for device in self.local]

    def _assemble(self, sharding: Sharding, shards: Sequence[jax.Array]) -> jax.Array:
        """Assemble one array from its shards on the local devices."""
        count = len(sharding.device_set)
        if count == 1:
            return shards[0]
        shape = shards[0].shape
        if sharding is not self.replicated:
            shape = (count * shape[0], *shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

    def _collective(self, body: Callable[[PyTree], PyTree], stays_sharded: bool = False) -> Callable[[Tree], Tree]:
        """Compile `body` as a collective over all devices, which takes and returns this process's arrays."""
        in_spec = PartitionSpec(AXIS)
        out_spec = in_spec if stays_sharded else PartitionSpec()
        mapped = jax.shard_map(body, mesh=self._mesh, in_specs=in_spec, out_specs=out_spec, check_vma=False)
        program = jax.jit(mapped, out_shardings=NamedSharding(self._mesh, out_spec))
        if self.processes == 1:
            return program
        global_sharding = NamedSharding(self._mesh, in_spec)
        local_sharding = self.sharded if stays_sharded else self.replicated

        def to_global(array: Array) -> jax.Array:
            on_devices = jax.device_put(array, self.sharded) if isinstance(array, np.ndarray) else array
            return self._assemble(global_sharding, self.local_shards(on_devices))

        def to_local(array: jax.Array) -> jax.Array:
            if len(self.local) == 1:
                return array.addressable_data(0)
            return self._assemble(local_sharding, self.local_shards(array))

        return lambda tree: jax.tree.map(to_local, program(jax.tree.map(to_global, tree)))


def _all_gather(array: jax.Array) -> jax.Array:
    return jax.lax.all_gather(array, AXIS, tiled=True)


def _all_reduce(arrays: list[jax.Array]) -> list[jax.Array]:
    """Sum by a reduce-scatter and an all-gather, so that a device's traffic doesn't grow with the number of devices."""
    devices = jax.lax.axis_size(AXIS)
    flat = jnp.concatenate([array.ravel() for array in arrays])
    slices = jnp.pad(flat, (0, -len(flat) % devices)).reshape(devices, -1)
    own_sum = tree_sum(jax.lax.all_to_all(slices, AXIS, 0, 0))[0]
    sums = jnp.split(_all_gather(own_sum), np.cumsum([array.size for array in arrays]))
    return [total.reshape(array.shape) for total, array in zip(sums, arrays, strict=False)]


def _all_to_all(arrays: list[jax.Array]) -> list[jax.Array]:
    devices = jax.lax.axis_size(AXIS)
    messages = jnp.concatenate([array.reshape(devices, -1) for array in arrays], axis=1)
    ends = np.cumsum([array.size // devices for array in arrays])
    received = jnp.split(jax.lax.all_to_all(messages, AXIS, 0, 0), ends, axis=1)
    return [part.reshape(array.shape) for part, array in zip(received, arrays, strict=False)]


def _merge_disjoint(array: jax.Array) -> jax.Array:
    # The values are added as integers, because adding floats would turn -0 into 0.
    bits = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.psum(bits, AXIS), array.dtype)


def _by_dtype(function: Callable[[list[jax.Array]], list[jax.Array]], tree: Tree) -> Tree:
    """Apply `function` to all leaves of each dtype at once, so that they travel as one message."""
    leaves, structure = jax.tree.flatten(tree)
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        indices = [index for index, leaf in enumerate(leaves) if leaf.dtype == dtype]
        for index, result in zip(indices, function([leaves[index] for index in indices]), strict=True):
            leaves[index] = result
    return jax.tree.unflatten(structure, leaves)
