"""Which samples are held out, such that each can still be predicted from the rest."""

import numpy as np
from numpy.typing import NDArray

from lsm.errors import InputError
from lsm.training.splits import CONTEXT, TRAIN


def keep_predictable(split: NDArray, pairs: NDArray, sides: list[NDArray]) -> NDArray:
    """Return one pair to training for each learned object or view that would have none there."""
    split = split.copy()
    for index in sides:
        trained = np.bincount(index, split == TRAIN) > 0
        _, first = np.unique(index, return_index=True)
        split[np.isin(pairs, pairs[first[~trained[index[first]]]])] = TRAIN
    return split


def add_context(split: NDArray, objects: NDArray, pairs: NDArray, seed: int) -> NDArray:
    """Make half the pairs of each wholly held-out object its context, from which the others are predicted."""
    unseen = np.bincount(objects, split == TRAIN)[objects] == 0
    distinct, first = np.unique(pairs[unseen], return_index=True)
    owner = objects[unseen][first]
    order = np.lexsort([np.random.default_rng(seed).random(len(owner)), owner])
    place = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
    return np.where(np.isin(pairs, distinct[order[place % 2 == 0]]), CONTEXT, split)


def require_trained_views(split: NDArray, views: NDArray, names: NDArray) -> None:
    untrained = np.bincount(views, split == TRAIN)[views] == 0
    if untrained.any():
        raise InputError(
            f"View {str(names[views[untrained.argmax()]])!r} is held out whole, but its features are learned, so "
            "nothing can be predicted in it. Use --data.hold_out pairs, or give --data.view_features."
        )
