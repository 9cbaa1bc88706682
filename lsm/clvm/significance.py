"""Is there any contrast? A permutation test on one Gaussian statistic, with no refitting."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lsm.clvm.start import Sketch, principal_axes

SHUFFLES = 199
MOST_AXES = 64


def contrast_p_value(values: Tensor, is_target: NDArray, groups: NDArray, seed: int) -> float:
    """Return the share of shuffled labellings whose target has a direction of as much excess variance.

    values: (rows, features), with NaN for gaps. Rows of one of `groups` are shuffled together.
    """
    random = np.random.default_rng(seed)
    sets = [values[torch.from_numpy(rows)].double() for rows in (is_target, ~is_target)]
    groups = np.concatenate([groups[is_target], groups[~is_target]])
    is_target = np.arange(len(values)) < is_target.sum()
    # Gaps count as the mean, which would make the set with more of them look quieter. So each row also
    # takes the gaps of a row of the other set.
    borrowed = [other.isnan()[random.integers(len(other), size=len(own))] for own, other in (sets, sets[::-1])]
    means = torch.stack([rows.nanmean(0) for rows in sets]).nan_to_num()
    centred = torch.cat(
        [(rows - mean).nan_to_num() * ~gaps for rows, mean, gaps in zip(sets, means, borrowed, strict=True)]
    )
    offsets = (means - means.mean(0))[torch.from_numpy(~is_target).long()]

    rank = max(1, min(MOST_AXES, centred.shape[1], min(map(len, sets)) // 4))
    variances, axes = principal_axes(Sketch(centred + offsets, len(centred)), rank)
    whitening = axes / variances.clamp(min=1e-12).sqrt()
    # One wild row would otherwise give the largest variance to whichever set it fell in.
    lengths = (centred @ whitening).norm(dim=1, keepdim=True)
    # The offsets go back in: only the rows as they came are exchangeable when there is no contrast.
    scores = (centred * (2 * lengths.median() / lengths).nan_to_num(1.0).clamp(max=1) + offsets) @ whitening
    scores = scores - scores.mean(0)
    scatter = scores.T @ scores + 1e-6 * len(scores) * torch.eye(rank)

    def excess(labels: NDArray) -> float:
        """Return the largest ratio, in any direction, of the target's variance to the background's."""
        chosen = scores[torch.from_numpy(labels)]
        count, total = len(chosen), chosen.sum(0)
        if not 0 < count < len(scores):
            return math.inf
        within = torch.linalg.cholesky(scatter - total.outer(total) * (1 / count + 1 / (len(scores) - count)))
        whitened = torch.linalg.solve_triangular(within, chosen.T @ chosen - total.outer(total) / count, upper=False)
        share = torch.linalg.eigvalsh(torch.linalg.solve_triangular(within, whitened.T, upper=False))[-1]
        return float(share / (1 - share).clamp(min=1e-12)) * (len(scores) - count) / count

    group = np.unique(groups, return_inverse=True)[1]
    in_target, in_background = (np.bincount(group, rows) > 0 for rows in (is_target, ~is_target))
    in_both = in_target & in_background
    observed, reached = excess(is_target), 0
    for _ in range(SHUFFLES):
        # A group with rows in both sets swaps them or not. The others trade sets among themselves.
        swapped = random.random(len(in_both)) < 0.5
        swapped[~in_both] = random.permutation(in_target[~in_both]) != in_target[~in_both]
        reached += excess(is_target ^ swapped[group]) >= observed * (1 - 1e-9)
    return (1 + reached) / (1 + SHUFFLES)
