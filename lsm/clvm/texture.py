"""The covariance of background images, with pairs of pixels at the same offset pooled as far as that helps.

A target's encoder takes any error in that covariance for target-only variation. An image of 28 x 28 pixels
has 300,000 covariances, and only 1,500 offsets.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lsm.clvm.start import Sketch

POOLED_SHARES = (0.0, 0.5, 0.9)
FEWEST_IMAGES = 10
# The fewest factors are taken whose held-out likelihood is within this many nats a pixel of the best.
SLACK = 0.002


def pool_by_offset(covariance: Tensor, shape: Sequence[int]) -> Tensor:
    """Average the entries whose two values have the same offset and the same pair of channels."""
    height, width, channels = *shape[:2], math.prod(shape[2:])
    row, column, channel = torch.unravel_index(torch.arange(len(covariance)), (height, width, channels))
    offset = (row[:, None] - row + height) * 2 * width + column[:, None] - column + width
    kind = ((offset * channels + channel[:, None]) * channels + channel).flatten()
    return (kind.bincount(covariance.flatten()) / kind.bincount().clamp(min=1))[kind].view_as(covariance)


def background_model(images: Tensor, shape: Sequence[int], least_noise: float) -> tuple[Sketch, int]:
    """Return the covariance and the number of factors that make a held-out fifth of `images` most likely.

    images: (images, values), centred and in random order.
    """

    def spectrum(rows: Tensor, share: float) -> tuple[Tensor, Tensor]:
        covariance = rows.T @ rows / len(rows)
        variances, axes = torch.linalg.eigh(covariance.lerp(pool_by_offset(covariance, shape), share))
        return variances.flip(0).clamp(min=least_noise), axes.flip(1)

    def tail(values: Tensor) -> Tensor:
        return values.flip(0).cumsum(0).flip(0)[1:]

    held_out, fitted = images.tensor_split([len(images) // 5])
    size, losses = images.shape[1], []
    left = torch.arange(size - 1, 0, -1)
    for share in POOLED_SHARES:
        variances, axes = spectrum(fitted, share)
        seen, noise = (held_out @ axes).square().mean(0), tail(variances) / left
        # Probabilistic PCA with 1, 2, ... factors.
        losses.append(
            ((seen / variances + variances.log()).cumsum(0)[:-1] + tail(seen) / noise + left * noise.log()) / 2
        )
    share, loss = min(zip(POOLED_SHARES, losses, strict=True), key=lambda pair: pair[1].min())
    variances, axes = spectrum(images, share)
    return Sketch((axes * variances.sqrt()).T, 1.0), 1 + int((loss <= loss.min() + SLACK * size).int().argmax())
