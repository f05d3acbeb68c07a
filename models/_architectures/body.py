"""The base class of the built-in models."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TypedDict

import equinox as eqx
import jax

from .._nn.types import Batch
from .fields import Fields


class Body(eqx.Module):
    """A model that embeds its inputs with `Fields`. `fields.head` gives the shape of its last layers."""

    fields: Fields

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        """Run the model on a batch.

        Args:
            batch: The arrays that the model's `FieldSpec` describes.
            key: A random key, which selects training mode, as for `MLP`.

        Returns:
            The outputs, `(n,)`, or `(n, spec.outputs)` if the spec has `outputs`.
        """
        raise NotImplementedError


class DeepOptions(TypedDict, total=False):
    """The options that a model passes on to its `MLP`s."""

    dropout: float
    batch_norm: bool


def body_class(module: str, name: str) -> Callable[..., Body]:
    """Import the class `name` from the file `module` of this folder."""
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
