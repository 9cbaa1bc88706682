"""The figures that are not means over test batches."""

import numpy as np
import torch
from numpy.typing import NDArray

from lsm.clvm import significance
from lsm.clvm.data import PairedData

MOST_ROWS_A_SET, FEWEST_ROWS_A_SET, MOST_VALUES_A_SET = 2000, 200, 10_000_000


def contrast_p_value(data: PairedData) -> float:
    """Test a sample of the rows of each set."""
    random = np.random.default_rng(data.seed)
    most = int(np.clip(MOST_VALUES_A_SET // len(data.schema["mean"]), FEWEST_ROWS_A_SET, MOST_ROWS_A_SET))
    sample = np.concatenate([random.permutation(data.set_rows(flag).numpy())[:most] for flag in (True, False)])
    values = data.comparable_values(torch.from_numpy(sample))
    return significance.contrast_p_value(values, data.is_target[sample], data.groups[sample], data.seed)


def centred_r2(found: NDArray, truth: NDArray) -> float:
    found, truth = found - found.mean(axis=0), truth - truth.mean(axis=0)
    return float(1 - np.square(found - truth).sum() / np.square(truth).sum())
