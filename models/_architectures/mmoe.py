"""Multi-gate mixture of experts (Ma et al., 2018, doi:10.1145/3219819.3220007)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp

from .._nn.layers import MLP, Dense, branch_key
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, concat_features


class MMoE(Body):
    """A mixture of `MLP` experts, with a gate and a tower for each task.

    It maps a batch to logits `(n,)` or `(n, outputs)`. Unlike the paper's model, it adds a linear part.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        tasks: How many of the spec's outputs each task takes. By default each takes one.
        experts: The number of experts.
        hidden: The widths of each expert's layers.
        tower_hidden: The widths of each tower's hidden layers.
        **options: `dropout` and `batch_norm` for the experts and the towers, as for `MLP`.

    Raises:
        ValueError: If `tasks` doesn't divide up the spec's outputs, if there is no expert, or if `hidden` is empty.

    Examples:
        >>> model = models.MMoE(models.FieldSpec(rows=5, ids=1, outputs=4), tasks=[1, 3], key=jax.random.key(0))
        >>> model({"ids": np.array([[3]]), "numbers": np.zeros((1, 0))}).shape
        (1, 4)
    """

    experts: tuple[MLP, ...]
    gates: tuple[Dense, ...]
    towers: tuple[MLP, ...]

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        tasks: Sequence[int] | None = None,
        experts: int = 4,
        hidden: Sequence[int] = (256, 128),
        tower_hidden: Sequence[int] = (64,),
        **options: Unpack[DeepOptions],
    ) -> None:
        outputs = spec.outputs or 1
        tasks = [1] * outputs if tasks is None else tasks
        if sum(tasks) != outputs or min(tasks) < 1:
            raise ValueError(f"tasks must be positive and sum to the spec's {outputs} outputs, and is {list(tasks)}.")
        if experts < 1 or not hidden:
            raise ValueError("MMoE needs an expert, and a layer in hidden.")
        keys = iter(jax.random.split(key, 1 + experts + 2 * len(tasks)))
        self.fields = Fields(spec, key=next(keys))
        self.experts = tuple(MLP(spec.width, hidden, None, key=next(keys), **options) for _ in range(experts))
        self.gates = tuple(Dense(spec.width, experts, key=next(keys)) for _ in tasks)
        self.towers = tuple(MLP(hidden[-1], tower_hidden, width, key=next(keys), **options) for width in tasks)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        x = concat_features(self.fields.vectors(batch), batch["numbers"])
        expert_outputs = [expert(x, key=branch_key(key, index)) for index, expert in enumerate(self.experts)]
        by_expert = jnp.stack(expert_outputs, axis=1)  # (n, experts, width)
        outputs = []
        for index, (gate, tower) in enumerate(zip(self.gates, self.towers, strict=True), len(self.experts)):
            mixed = (jax.nn.softmax(gate(x))[..., None] * by_expert).sum(axis=1)
            outputs.append(tower(mixed, key=branch_key(key, index)))
        return self.fields.wide(batch) + self.fields.head.shaped(jnp.concatenate(outputs, axis=1))
