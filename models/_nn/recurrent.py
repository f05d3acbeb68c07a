"""Recurrent layers over padded sequences."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .types import PyTree


class TanhCell(eqx.Module):
    """The cell of a plain RNN. Its attributes are named like those of Equinox's LSTM and GRU cells."""

    weight_ih: jax.Array
    weight_hh: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, hidden: int, *, key: jax.Array) -> None:
        shapes = ((hidden, inputs), (hidden, hidden), (hidden,))
        bound = hidden**-0.5
        self.weight_ih, self.weight_hh, self.bias = (
            jax.random.uniform(jax.random.fold_in(key, i), shape, jnp.float32, -bound, bound)
            for i, shape in enumerate(shapes)
        )

    def __call__(self, x: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.tanh(self.weight_ih @ x + self.weight_hh @ state + self.bias)


Cell = TanhCell | eqx.nn.LSTMCell | eqx.nn.GRUCell
CELLS: dict[str, type[Cell]] = {"rnn": TanhCell, "lstm": eqx.nn.LSTMCell, "gru": eqx.nn.GRUCell}


class Recurrent(eqx.Module):
    """A recurrent layer over padded sequences, with PyTorch's equations.

    Args:
        inputs: The width of the input at each position.
        hidden: The width of the state.
        cell: `"rnn"`, `"lstm"` or `"gru"`.
        key: The random key for the initial weights.
        bidirectional: Whether a second cell runs backwards from each row's last real position. Its outputs are
            concatenated after the first cell's.

    Raises:
        ValueError: If `cell` is unknown.

    Examples:
        >>> layer = models.Recurrent(3, 2, "gru", key=jax.random.key(0))
        >>> outputs, last = layer(np.ones((4, 5, 3)), lengths=[5, 2, 1, 3])
        >>> outputs.shape, last.shape
        ((4, 5, 2), (4, 2))
    """

    forward: Cell
    backward: Cell | None
    hidden: int = eqx.field(static=True)

    def __init__(
        self, inputs: int, hidden: int, cell: str = "gru", *, key: jax.Array, bidirectional: bool = False
    ) -> None:
        if cell not in CELLS:
            raise ValueError(f"cell is 'rnn', 'lstm' or 'gru', not {cell!r}.")
        forward_key, backward_key = jax.random.split(key)
        self.forward = CELLS[cell](inputs, hidden, key=forward_key)
        self.hidden = hidden
        self.backward = CELLS[cell](inputs, hidden, key=backward_key) if bidirectional else None

    def __call__(self, x: ArrayLike, lengths: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """Run the layer over a batch of sequences.

        Args:
            x: The sequences, `(n, length, inputs)`. Values past a row's length affect no output and no gradient.
            lengths: Each row's length, as integers `(n,)`. By default no row is padded.

        Returns:
            The outputs, `(n, length, width)`, and the last states, `(n, width)`. `width` is `hidden`, or twice that if
                the layer is bidirectional. Outputs past a row's length are zeros.

        Raises:
            ValueError: If a shape is wrong, or a length is outside `0..length`. Under `jit`, such a length gives NaN
                instead.
        """
        x = jnp.asarray(x)
        inputs = self.forward.weight_ih.shape[1]
        if x.ndim != 3 or x.shape[2] != inputs or (lengths is not None and np.shape(lengths) != x.shape[:1]):
            given = () if lengths is None else np.shape(lengths)
            raise ValueError(f"this layer takes (n, length, {inputs}) and lengths (n,), not {x.shape} and {given}.")
        lengths = jnp.full(x.shape[0], x.shape[1]) if lengths is None else jnp.asarray(lengths)
        is_out_of_range = (lengths < 0) | (lengths > x.shape[1])
        if not isinstance(is_out_of_range, jax.core.Tracer) and is_out_of_range.any():
            row = int(is_out_of_range.argmax())
            raise ValueError(f"row {row} has the length {lengths[row]}, and the sequences have {x.shape[1]} positions.")
        is_real = (jnp.arange(x.shape[1])[:, None] < lengths)[..., None]
        steps = jnp.where(is_real, x.swapaxes(0, 1), 0), is_real
        passes = [self._scan(self.forward, steps, reverse=False)]
        if self.backward is not None:
            passes.append(self._scan(self.backward, steps, reverse=True))
        outputs, last = (jnp.concatenate(parts, axis=-1) for parts in zip(*passes, strict=True))
        outputs, last = (jnp.where(is_out_of_range[:, None], jnp.nan, part) for part in (outputs, last))
        return outputs.swapaxes(0, 1), last

    def _scan(self, cell: Cell, steps: tuple[jax.Array, jax.Array], reverse: bool) -> tuple[jax.Array, jax.Array]:
        """Run one cell over the steps. Padding keeps the state, so a reverse pass reaches the last item with zeros."""

        def advance(state: PyTree, step: tuple[jax.Array, jax.Array]) -> tuple[PyTree, jax.Array]:
            x, real = step
            state = jax.tree.map(lambda new, old: jnp.where(real, new, old), jax.vmap(cell)(x, state), state)
            return state, jnp.where(real, jax.tree.leaves(state)[0], 0)

        zeros = jnp.zeros((steps[0].shape[1], self.hidden), steps[0].dtype)
        start = (zeros, zeros) if isinstance(cell, eqx.nn.LSTMCell) else zeros
        state, outputs = jax.lax.scan(advance, start, steps, reverse=reverse)
        return outputs, jax.tree.leaves(state)[0]
