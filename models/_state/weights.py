"""Convert the arrays of a model or a training state to and from safetensors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from .._nn.lazy_array import LazyArray, blocks_of
from .._nn.names import map_named, named_arrays
from .._nn.types import Array, PyTree, Tree

NAMED_CODES = {"BOOL": "bool", "BF16": "bfloat16"}  # other codes are a letter and a bit width, such as F32


def to_chunks(tree: PyTree) -> Iterator[memoryview]:
    """Serialize a tree's arrays in the safetensors format.

    On a CPU the chunks are views of the arrays' memory, whereas `safetensors.numpy.save` would copy all of it twice.

    Args:
        tree: A model, a `TrainState` or any other pytree.

    Yields:
        The chunks of the file, to be written one after another.

    Examples:
        >>> import safetensors.numpy
        >>> safetensors.numpy.load(b"".join(models.to_chunks({"w": np.float32([1, 2])})))
        {'w': array([1., 2.], dtype=float32)}
    """
    # The widest dtypes come first, so that every array is aligned.
    arrays = dict(sorted(named_arrays(tree).items(), key=lambda item: -item[1].dtype.itemsize))
    header = {}
    start = 0
    for name, array in arrays.items():
        end = start + array.size * array.dtype.itemsize
        header[name] = {"dtype": _dtype_code(array.dtype), "shape": array.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for array in arrays.values():
        yield from _raw_bytes(array)


def from_bytes(like: Tree, data: bytes) -> Tree:
    """Load the arrays of a safetensors file into a tree.

    Args:
        like: A tree with the expected names, shapes and dtypes, such as a model or `Trainer.shapes`.
        data: The file's content.

    Returns:
        The tree `like`, with the file's arrays in place of its own.

    Raises:
        ValueError: If the file's names, shapes or dtypes differ from the tree's.

    Examples:
        >>> data = b"".join(models.to_chunks({"w": np.float32([1, 2])}))
        >>> models.from_bytes({"w": np.zeros(2, "float32")}, data)["w"].tolist()
        [1.0, 2.0]
    """
    stored = {name: _decode_array(entry, entry["data"]) for name, entry in safetensors.deserialize(data)}
    check_alike(stored, named_arrays(like), "in the file", "in the model")
    return map_named(lambda name, _: jnp.asarray(stored.pop(name)), like)  # `pop` frees each array once it is copied


def with_arrays(like: Tree, arrays: Mapping[str, Array | LazyArray], source: str = "the file") -> Tree:
    """Put `arrays` into the tree `like` by name, without copying them.

    Raises `ValueError` if a name, dtype or shape differs. `source` says in its message where the arrays are from.
    """
    check_alike(arrays, named_arrays(like), f"in {source}", "in the model")
    return map_named(lambda name, _: arrays[name], like)


def views_of(data: np.ndarray) -> dict[str, np.ndarray]:
    """Return views of the arrays in the bytes of a file that `to_chunks` wrote. safetensors would copy them."""
    header_end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:header_end].tobytes())
    body = data[header_end:]
    return {name: _decode_array(entry, body[slice(*entry["data_offsets"])]) for name, entry in header.items()}


def _dtype_code(dtype: np.dtype) -> str:
    codes = {name: code for code, name in NAMED_CODES.items()}
    return codes.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def _decode_array(entry: Mapping[str, Any], data: np.ndarray | bytes) -> np.ndarray:
    """View the bytes of one safetensors entry. `safetensors.numpy` isn't used, because it lacks bfloat16."""
    code = entry["dtype"]
    dtype = NAMED_CODES.get(code) or f"{code[0].lower()}{int(code[1:]) // 8}"
    return np.frombuffer(data, jnp.dtype(dtype)).reshape(entry["shape"])


def check_alike(one: Mapping[str, Array | LazyArray], other: Mapping[str, Array], here: str, there: str) -> None:
    """Raise `ValueError` if the arrays' names, dtypes or shapes differ. `here` and `there` label the two sides."""

    def describe(array: Array | LazyArray | None) -> str:
        return "absent" if array is None else f"{array.dtype} {array.shape}"

    for name in sorted(one.keys() | other.keys()):
        first = describe(one.get(name))
        second = describe(other.get(name))
        if first != second:
            raise ValueError(f"{name!r} is {first} {here}, and {second} {there}.")


def weights_sha256(tree: PyTree) -> str:
    """Hash a tree's arrays.

    Args:
        tree: A model, a `TrainState` or any other pytree.

    Returns:
        The SHA-256 of every array's name, dtype, shape and bits, in hexadecimal.

    Examples:
        >>> models.weights_sha256({"w": np.float32([0.0])}) == models.weights_sha256({"w": np.float32([-0.0])})
        False
    """
    digest = hashlib.sha256()
    for name, array in sorted(named_arrays(tree).items()):
        digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
        for piece in _raw_bytes(array):
            digest.update(piece)
    return digest.hexdigest()


def _raw_bytes(array: Array | LazyArray) -> Iterator[memoryview]:
    pieces = (array[block] for block in blocks_of(array)) if isinstance(array, LazyArray) else [array]
    for piece in pieces:
        yield np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
