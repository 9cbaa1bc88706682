"""Which rows are held out."""

import numpy as np
from numpy.typing import NDArray

from lsm.errors import InputError

# Context rows are neither trained on nor scored: held-out rows are predicted from them.
SPLITS = ("train", "val", "test", "context")
TRAIN, VAL, TEST, CONTEXT = range(4)


def split_groups(groups: NDArray, val_fraction: float, test_fraction: float, seed: int, unit: str) -> NDArray[np.int64]:
    """Return TRAIN, VAL or TEST for each row, keeping rows of one group together.

    A fraction above zero holds out at least one group. `unit` names the groups in an error.
    """
    distinct, group_of_row = np.unique(groups, return_inverse=True)
    val, test = (held_out_count(len(distinct), share) for share in (val_fraction, test_fraction))
    if val + test >= len(distinct):
        raise InputError(
            f"There are only {len(distinct)} {unit}, and holding out {val} for validation and {test} for "
            "testing leaves none to train on. Give more, or lower --data.val_fraction and "
            "--data.test_fraction."
        )
    split = np.repeat([TEST, VAL, TRAIN], [test, val, len(distinct) - val - test])
    return np.random.default_rng(seed).permutation(split)[group_of_row]


def held_out_count(total: int, fraction: float) -> int:
    return max(1, round(total * fraction)) if fraction else 0
