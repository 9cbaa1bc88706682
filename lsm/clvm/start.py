"""Closed-form starting values, and the number of shared factors. Rows here are centred, with no gaps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Up to this size on its shorter side, a matrix is decomposed exactly.
EXACT_SIZE = 1500
MOST_SHARED = 50
# A target-only factor must have this many times the variance of any shared one that is left out.
CONTRAST_MARGIN = 2.0


class Sketch(NamedTuple):
    """Rows whose scatter, divided by `size`, is a set's covariance."""

    rows: Tensor
    size: float


def principal_axes(sketch: Sketch, rank: int) -> tuple[Tensor, Tensor]:
    """Return the largest `rank` variances and their axes, (features, rank). Never forms more than it must."""
    rows = sketch.rows / math.sqrt(sketch.size)
    if min(rows.shape) > EXACT_SIZE:
        probe = torch.randn(rows.shape[1], 2 * rank + 10, generator=torch.Generator().manual_seed(0)).to(rows)
        for _ in range(3):
            probe = rows.T @ torch.linalg.qr(rows @ probe).Q
        rows = probe.T
    wide = len(rows) < rows.shape[1]
    variances, axes = (
        part.flip(-1)[..., :rank] for part in torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    )
    variances = variances.clamp(min=0)
    axes = torch.nn.functional.normalize(rows.T @ axes, dim=0) if wide else axes
    axes = axes * (variances > 1e-12 * variances[:1])
    # Signs are fixed so that every process, and every linear algebra library, starts alike.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    missing = rank - len(variances)
    return torch.nn.functional.pad(variances, (0, missing)), torch.nn.functional.pad(axes, (0, missing))


def probabilistic_pca(sketch: Sketch, rank: int, least_noise: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the axes, the variance along each, and the variance in every other direction."""
    variances, axes = principal_axes(sketch, rank)
    rest = sketch.rows.square().sum() / sketch.size - variances.sum()
    noise = (rest / (len(axes) - rank)).clamp(min=least_noise)
    return axes, variances.maximum(1.01 * noise), noise


def starting_values(
    target: Sketch, background: Sketch, shared: int, own: int, least_noise: float
) -> tuple[Tensor, Tensor]:
    """Return [S W] and the noise: S from the background, W from what the target has beyond that model."""
    axes, variances, noise = probabilistic_pca(background, shared, least_noise)

    def to_power(rows: Tensor, power: float) -> Tensor:
        return rows * noise**power + (rows @ axes * (variances**power - noise**power)) @ axes.T

    ratios, directions = principal_axes(Sketch(to_power(target.rows, -0.5), target.size), own)
    own_loadings = to_power((directions * (ratios - 1).clamp(min=0.01).sqrt()).T, 0.5).T
    return torch.cat([axes * (variances - noise).sqrt(), own_loadings], dim=1), noise


def count_shared(target: Sketch, background: Sketch, own: int, most: int) -> int:
    """Choose the number of shared factors, without labels.

    Too few leave background variation for W to take, and too many eat into the contrast. So take the
    background's components that exceed those of independent features (Horn, 1965). Then go on while the
    strongest one left could pass for a target-only factor, and stands above the noise.
    """
    varies = background.rows.any(0)
    rows, size = background.size - 1, int(min(background.size - 1, int(varies.sum()), EXACT_SIZE))
    most = min(most, MOST_SHARED, size - 1)
    if most <= 1:
        return 1
    spread = (background.rows[:, varies].square().sum(0) / background.size).sqrt()
    target, background = (Sketch(sketch.rows[:, varies] / spread, sketch.size) for sketch in (target, background))
    variances, axes = principal_axes(background, size)
    # The edge of the Marchenko-Pastur law, and the threshold of Gavish and Donoho (2014).
    chance = (1 + math.sqrt(len(spread) / rows)) ** 2
    aspect = min(rows, len(spread)) / max(rows, len(spread))
    noise = (0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43) ** 2 * variances.median()
    count = max(1, int((variances > chance).sum()))
    while count < most and variances[count] > noise:
        beyond = target.rows - target.rows @ axes[:, :count] @ axes[:, :count].T
        if principal_axes(Sketch(beyond, target.size), own)[0][-1] > CONTRAST_MARGIN * variances[count]:
            break
        count += 1
    return min(count, most)
