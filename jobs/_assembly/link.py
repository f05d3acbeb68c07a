"""From a model's output to a prediction."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Link(NamedTuple):
    """`output * scale + shift`, and for a probability the sigmoid of that.

    A regression learns a standardized label. Training on a share of the negatives multiplies the odds by its
    inverse, which the shift undoes.
    """

    scale: float
    shift: float
    sigmoid: bool

    def linear(self, outputs: Any) -> Any:
        return outputs * self.scale + self.shift

    def __call__(self, outputs: Any, xp: Any = np) -> Any:
        with np.errstate(invalid="ignore"):
            return xp.exp(-xp.logaddexp(0, -self.linear(outputs))) if self.sigmoid else self.linear(outputs)
