"""Kernels over objects or over views, each as a low-rank factor."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lsm.own_classes import instantiate

KernelName = Literal["linear", "rbf", "matern"]

# Relative to the diagonal. Long length scales make the inducing points' kernel singular even in float64.
JITTER = 1e-6
# Dimensions of learned features under a non-linear kernel.
LEARNED_DIMS = 4
# A user's kernel gives only whole matrices, so its diagonal comes from blocks of this size.
DIAGONAL_BLOCK = 256


class Factor(NamedTuple):
    rows: Tensor  # (count, rank); the kernel is approximately rows @ rows.T
    diagonal: Tensor  # The kernel's exact diagonal, (count,)


class FreeForm(nn.Module):
    """A linear kernel on learned features, which can be any kernel of its rank."""

    def __init__(self, count: int, rank: int) -> None:
        super().__init__()
        self.rank = rank
        features = torch.randn(count, rank) / math.sqrt(rank)
        # All start out alike, so that what is common to them is not lost at the first step.
        features[:, 0] = 1
        self.features = nn.Parameter(features / math.sqrt(2))

    def forward(self, index: Tensor, observed: Tensor) -> Factor:
        rows = self.features.index_select(0, index)
        return Factor(rows, rows.square().sum(-1))


class Nystrom(nn.Module):
    """A kernel on features, factored through inducing points. It is exact at those points.

    `columns` gives each feature's length scale by number. A periodic column comes as its cosine and
    sine with one scale, on which the RBF kernel is exp(-2 sin^2(pi delta / period) / scale^2).
    Given `learned`, a count, the features are parameters and so are the inducing points.
    """

    def __init__(self, kernel: KernelName | nn.Module, inducing: Tensor, columns: list[int], learned: int = 0) -> None:
        super().__init__()
        self.kernel, self.rank = kernel, len(inducing)
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)
        self.inducing = nn.Parameter(inducing.clone()) if learned else nn.Buffer(inducing.clone())
        self.features = nn.Parameter(0.3 * torch.randn(learned, len(columns))) if learned else None
        self.log_length = nn.Parameter(torch.full((max(columns) + 1,), math.log(max(columns) + 1) / 2))
        self.log_variance = nn.Parameter(torch.zeros(()))

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the kernel, without its variance, between the rows of scaled features."""
        if isinstance(self.kernel, nn.Module):
            return self.kernel(left, right)
        product = left @ right.T
        if self.kernel == "linear":
            return 1 + product
        squared = left.square().sum(-1)[:, None] + right.square().sum(-1) - 2 * product
        if self.kernel == "rbf":
            return (-squared / 2).exp()
        distance = (3 * squared.clamp(min=1e-12)).sqrt()
        return (1 + distance) * (-distance).exp()

    def diagonal(self, scaled: Tensor) -> Tensor:
        if isinstance(self.kernel, nn.Module):
            return torch.cat([self.kernel(block, block).diagonal() for block in scaled.split(DIAGONAL_BLOCK)])
        return 1 + scaled.square().sum(-1) if self.kernel == "linear" else torch.ones_like(scaled[:, 0])

    def forward(self, index: Tensor, observed: Tensor) -> Factor:
        features = observed if self.features is None else self.features.index_select(0, index)
        scaled = torch.cat([self.inducing, features]).double() * (-self.log_length.double()).exp()[self.columns]
        between = self.covariance(scaled, scaled[: self.rank])
        inducing = between[: self.rank]
        cholesky = torch.linalg.cholesky_ex(inducing + JITTER * inducing.diagonal().diag()).L
        rows = torch.linalg.solve_triangular(cholesky.T, between[self.rank :], upper=True, left=False)
        dtype, variance = self.log_variance.dtype, self.log_variance.exp()
        return Factor(rows.to(dtype) * variance.sqrt(), self.diagonal(scaled[self.rank :]).to(dtype) * variance)


def spread_out(points: Tensor, count: int) -> Tensor:
    """Return up to `count` distinct rows, each the farthest from those before it."""
    chosen: list[Tensor] = []
    distance = (points - points.mean(0)).square().sum(-1) + 1
    while len(chosen) < count and distance.max() > 1e-10:
        chosen.append(points[distance.argmax()])
        to_latest = (points - chosen[-1]).square().sum(-1)
        distance = to_latest if len(chosen) == 1 else distance.minimum(to_latest)
    return torch.stack(chosen)


def most_rank(side: dict[str, Any], kernel: Any) -> int:
    """Return the rank beyond which a side's factor gains nothing."""
    if not side["observed"]:
        return side["count"]
    inducing = side["inducing"]
    return min(len(inducing), inducing.shape[1] + 1) if kernel == "linear" else len(inducing)


def make_side(side: dict[str, Any], kernel: Any, rank: int | None, option: str = "kernel") -> FreeForm | Nystrom:
    assert rank is not None
    if isinstance(kernel, dict):
        features = len(side["observed"]["columns"]) if side["observed"] else LEARNED_DIMS
        kernel = instantiate(kernel, option, features=features).double()
    kernel = {"periodic": "rbf", "free": "linear"}.get(kernel, kernel)
    if side["observed"]:
        return Nystrom(kernel, side["inducing"][:rank], side["observed"]["columns"])
    if kernel == "linear":
        return FreeForm(side["count"], rank)
    return Nystrom(kernel, torch.randn(rank, LEARNED_DIMS), [0] * LEARNED_DIMS, learned=side["count"])
