"""From the spread of decoded draws to a standard deviation whose 90% interval holds on validation data.

The draws say where a prediction is unsure, but not by how much: they miss what the decoder cannot draw.
"""

import math

import torch
from torch import Tensor, nn

NORMAL_90 = 1.644854
BINS = 16
FEWEST_A_BIN = 50
# A pixel is foreground if it differs from the background by this share of the data's range.
FOREGROUND_SHARE = 0.1


class Calibration(nn.Module):
    """A piecewise linear map from spread to standard deviation, both standardised. At first the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.spreads, self.deviations = (nn.Buffer(torch.linspace(0.01, 1, BINS)) for _ in range(2))

    def forward(self, spread: Tensor) -> Tensor:
        upper = torch.bucketize(spread.contiguous(), self.spreads).clamp(1, BINS - 1)
        low, high = self.spreads[upper - 1], self.spreads[upper]
        share = ((spread - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
        inside = torch.lerp(self.deviations[upper - 1], self.deviations[upper], share)
        # Beyond what validation saw, the deviation grows with the spread.
        return inside * (spread / self.spreads[-1].clamp(min=1e-12)).clamp(min=1)

    def fit(self, spread: Tensor, error: Tensor, foreground: Tensor) -> None:
        """Take flat tensors, with the size of each value's error."""
        order = spread.argsort(stable=True)
        bins = order.tensor_split(max(1, min(BINS, len(order) // FEWEST_A_BIN)))
        bins = tuple(bins[index * len(bins) // BINS] for index in range(BINS))
        self.spreads.copy_(torch.stack([spread[members].median() for members in bins]))
        # Misses gather in the foreground, so it counts for as much as all values together.
        weight = 1 / len(error) + foreground.double() / foreground.sum().clamp(min=1)
        quantiles = torch.stack([_weighted_quantile(error[members], weight[members], 0.9) for members in bins])
        self.deviations.copy_(quantiles.clamp(min=1e-4) / NORMAL_90)


def _weighted_quantile(values: Tensor, weight: Tensor, share: float) -> Tensor:
    values, order = values.sort(stable=True)
    # The margin keeps rounding from deciding a tie, which equal weights often give.
    return values[(weight[order].cumsum(0) < (share + 1e-9) * weight.sum()).sum()]


def foreground(samples: Tensor, background: Tensor, value_range: list[float]) -> Tensor:
    """Mark the pixels, (rows, height, width, channels), that differ from the colour `background`."""
    differs = (samples - background).abs() > FOREGROUND_SHARE * (value_range[1] - value_range[0])
    return differs.any(-1, keepdim=True) & samples.isfinite()


def border_colour(images: Tensor) -> Tensor:
    border = torch.cat([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], dim=1)
    return border.flatten(0, 1).nanmedian(0).values


def gaussian_crps(error: Tensor, deviation: Tensor) -> Tensor:
    """Return the continuous ranked probability score of N(0, deviation^2) for `error`."""
    z = error / deviation
    density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    return deviation * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
