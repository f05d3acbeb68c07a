"""A model's arrays by path name, to and from safetensors bytes."""

from __future__ import annotations

import hashlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy


def named_arrays(tree: Any) -> dict[str, Any]:
    """Every array in `tree` under its path, such as `deep.layers.0.weight`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): leaf for path, leaf in leaves if _is_array(leaf)}


def weights_to_bytes(model: Any) -> bytes:
    """The model's arrays as a safetensors file."""
    return safetensors.numpy.save({name: np.asarray(x) for name, x in named_arrays(model).items()})


def weights_from_bytes(like: Any, data: bytes) -> Any:
    """The model `like`, with the arrays of a safetensors file. Raises `ValueError` if they don't fit."""
    stored = safetensors.numpy.load(data)
    found, wanted = ({k: (x.shape, str(x.dtype)) for k, x in d.items()} for d in (stored, named_arrays(like)))
    for name in sorted(found.keys() | wanted.keys()):
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"the weights don't fit the model: {name!r} is {found.get(name, 'absent')} in the file, "
                f"and {wanted.get(name, 'absent')} in the model."
            )
    return jax.tree.map_with_path(lambda p, x: jnp.asarray(stored[_name(p)]) if _is_array(x) else x, like)


def weights_sha256(model: Any) -> str:
    """A hash of every array's name, dtype, shape and bits."""
    digest = hashlib.sha256()
    for name, leaf in sorted(named_arrays(model).items()):
        array = np.asarray(leaf)
        digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
