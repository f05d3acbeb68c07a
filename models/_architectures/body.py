"""What the built-in models have in common."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TypedDict

import equinox as eqx
import jax

from .._nn.types import Batch
from .fields import Fields


class Body(eqx.Module):
    """A model over `Fields`. Its last layers take their shape from `fields.head`."""

    fields: Fields

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        """`(n,)`, or `(n, spec.outputs)`. A call with a `key` is one in training."""
        raise NotImplementedError


class DeepOptions(TypedDict, total=False):
    """What a model passes on to its `MLP`s."""

    dropout: float
    batch_norm: bool


def body_class(module: str, name: str) -> Callable[..., Body]:
    """The class `name` in the file `module` of this folder."""
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
