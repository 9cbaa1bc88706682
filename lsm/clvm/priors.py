"""Priors on the loadings. Each is a Gaussian scale mixture, so the M-step stays a ridge regression.

A prior maps the loadings' expected squares, (features, factors), to the precision that each gets and to
its term in the objective, with the scales' own variational factors at their optimum.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The inverse-gamma prior on a column's variance: vague.
ARD_SHAPE = ARD_SCALE = 1e-6
HORSESHOE_ITERATIONS = 60
# Far above the precision of any data, and still safe to factorise.
MOST_PRECISION = 1e14


class Penalty(NamedTuple):
    precision: Tensor  # (features, factors)
    log_prior: Tensor  # (), up to a constant that does not depend on the loadings


def gaussian(squares: Tensor) -> Penalty:
    return Penalty(torch.ones_like(squares), -squares.sum() / 2)


def flat(squares: Tensor) -> Penalty:
    return Penalty(torch.zeros_like(squares), squares.new_zeros(()))


def relevance(squares: Tensor) -> Penalty:
    """A variance for each column, so that a column that the data does not need shrinks away."""
    shape, scale = ARD_SHAPE + len(squares) / 2, ARD_SCALE + squares.sum(0) / 2
    return Penalty((shape / scale).expand_as(squares), -shape * scale.log().sum())


def group_lasso(squares: Tensor, strength: float) -> Penalty:
    """-strength times the sum of the rows' lengths."""
    lengths = squares.sum(1, keepdim=True).sqrt()
    return Penalty((strength / lengths).clamp(max=MOST_PRECISION).expand_as(squares), -strength * lengths.sum())


def horseshoe(squares: Tensor) -> Penalty:
    """Row d is N(0, rho_d^2 tau^2 I), with standard half-Cauchy rho_d and tau.

    A half-Cauchy is a pair of inverse gammas (Wand et al., 2011), which makes every update closed-form.
    """
    features, factors = squares.shape
    energy, shape, overall_shape = squares.sum(1).clamp(min=1e-300) / 2, (factors + 1) / 2, (features * factors + 1) / 2

    def inverse_scale(rate: Tensor, shape: float) -> Tensor:
        """Solve r = shape / (1 / (1 + r) + rate) for r > 0, without cancellation."""
        middle = 1 + rate - shape
        root = (middle.square() + 4 * rate * shape).sqrt()
        return torch.where(middle > 0, 2 * shape / (root + middle), (root - middle) / (2 * rate))

    # The objective is concave in the logs of the precisions, so bisection on its slope finds the optimum.
    low, high = squares.new_tensor(-30.0), squares.new_tensor(60.0)
    for _ in range(HORSESHOE_ITERATIONS):
        overall = ((low + high) / 2).exp()
        local = inverse_scale(overall * energy, shape)
        rising = overall_shape > overall / (1 + overall) + overall * (local * energy).sum()
        low, high = overall.log().where(rising, low), high.where(rising, overall.log())
    log_prior = (shape * local.log() - local.log1p() - overall * local * energy).sum()
    log_prior = log_prior + overall_shape * overall.log() - overall.log1p()
    return Penalty((overall * local).clamp(max=MOST_PRECISION)[:, None].expand_as(squares), log_prior)


def universal_strength(rows: int, features: int, factors: int) -> float:
    """Return the group lasso's strength that noise of unit variance is unlikely to overcome."""
    return math.sqrt(rows) * (math.sqrt(factors) + math.sqrt(2 * math.log(features)))
