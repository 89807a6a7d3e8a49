"""An optimiser's settings, and the numbers that the kernels take from them for one step."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._inputs.amounts import as_amount, as_count
from .._inputs.arrays import as_choice, as_flag

STATE_NAMES = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}
_SMALLEST_EPS = 2.0**-63  # the square of a smaller gradient is lost, and it would be divided by 0


class Rule(NamedTuple):
    """src/update/job.h describes these."""

    rate: float
    eps: float
    keep: float
    l2: float
    clip: float
    forget: tuple[float, float]
    stochastic: bool
    seed: int
    step: int


def _as_betas(betas: Any) -> tuple[float, float]:
    if not np.iterable(betas) or len(pair := list(betas)) != 2:
        raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
    return as_amount(pair[0], "betas[0]", 1), as_amount(pair[1], "betas[1]", 1)


class Settings(NamedTuple):
    """`Optimizer`'s arguments."""

    method: str
    learning_rate: float
    eps: float
    betas: tuple[float, float]
    weight_decay: float
    weight_decay_mode: str
    max_gradient: float | None
    stochastic_rounding: bool
    seed: int

    def checked(self) -> "Settings":
        return Settings(
            as_choice(self.method, "method", STATE_NAMES),
            as_amount(self.learning_rate, "learning_rate"),
            as_amount(self.eps, "eps"),
            _as_betas(self.betas),
            as_amount(self.weight_decay, "weight_decay"),
            as_choice(self.weight_decay_mode, "weight_decay_mode", ("decoupled", "l2")),
            None if self.max_gradient is None else as_amount(self.max_gradient, "max_gradient"),
            as_flag(self.stochastic_rounding, "stochastic_rounding"),
            as_count(self.seed, "seed"),
        )

    @property
    def clip(self) -> float:
        return math.inf if self.max_gradient is None else self.max_gradient

    def rule_for(self, step: int) -> Rule:
        """The first step is number 1."""
        (first, second), is_l2 = self.betas, self.weight_decay_mode == "l2"
        correction = math.sqrt(1 - second**step) / (1 - first**step) if self.method == "adam" else 1
        return Rule(
            rate=self.learning_rate * correction,
            eps=max(self.eps, _SMALLEST_EPS),
            keep=1 if is_l2 else 1 - self.learning_rate * self.weight_decay,
            l2=self.weight_decay if is_l2 else 0,
            clip=self.clip,
            forget=(1 - first, 1 - second),
            stochastic=self.stochastic_rounding,
            seed=self.seed,
            step=step % 2**64,
        )
