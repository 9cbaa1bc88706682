"""Is there any contrast? A permutation test on one Gaussian statistic, with no refitting."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lsm.clvm.start import Sketch, principal_axes

SHUFFLES = 199
MOST_ROWS_A_SET = 2000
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
    pooled = torch.cat(
        [(rows - rows.nanmean(0)).nan_to_num() * ~gaps for rows, gaps in zip(sets, borrowed, strict=True)]
    )

    rank = max(1, min(MOST_AXES, pooled.shape[1], min(map(len, sets)) // 4))
    variances, axes = principal_axes(Sketch(pooled, len(pooled)), rank)
    scores = pooled @ axes / variances.clamp(min=1e-12).sqrt()
    # One wild row would otherwise give the largest variance to whichever set it fell in.
    lengths = scores.norm(dim=1, keepdim=True)
    scores = scores * (2 * lengths.median() / lengths).nan_to_num(1.0).clamp(max=1)
    variances, axes = principal_axes(Sketch(scores, len(scores)), rank)
    scores = scores @ axes / variances.clamp(min=1e-12).sqrt()

    def excess(labels: NDArray) -> float:
        chosen = scores[torch.from_numpy(labels)]
        chosen = chosen - chosen.mean(0)
        return float(torch.linalg.eigvalsh(chosen.T @ chosen / len(chosen))[-1])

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
