"""Each feature's centre and spread, and standardised values. A large set is never copied whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lsm.clvm.sources import RowSet
from lsm.errors import InputError

# Values that are handled at once. So few stay in the processor's cache from one operation to the next.
CHUNK_VALUES = 64_000


def fit_scales(sets: Sequence[RowSet], training: Sequence[NDArray], by_feature: bool) -> dict[str, Any]:
    """Return the training rows' mean, and their spread about the mean of their own set."""
    count, mean, squares = map(torch.from_numpy, np.stack(list(map(_moments, sets, training)), axis=1))
    total = count.sum(0).clamp(min=1)
    centre, variance = (mean * count).sum(0) / total, squares.sum(0) / total
    varies = variance > (1e-12 * centre.abs()).square()
    if not varies.any():
        raise InputError(f"{sets[0].name}: no feature varies within a set. Check the input.")
    spread = (variance.where(varies, 1) if by_feature else variance.mean().expand_as(variance)).sqrt()
    return {
        "mean": centre,
        "spread": spread,
        "set_means": ((mean - centre) * (count > 0) / spread).T.contiguous(),
        "target_variance": (squares[0] / count[0].clamp(min=1) / spread.square()).clamp(min=1e-3),
    }


def standardise(sets: Sequence[RowSet], mean: NDArray, spread: NDArray) -> tuple[NDArray[np.float32], int]:
    """Return the rows of all sets in one array, and the number of gaps in it."""
    values, scale, gaps = np.empty((sum(map(len, sets)), len(mean)), np.float32), 1 / spread, 0
    for rows, part in zip(sets, np.split(values, [len(sets[0])]), strict=False):
        for span, chunk in _chunks(rows):
            chunk -= mean
            chunk *= scale
            part[span] = chunk
            gaps += int(np.count_nonzero(np.isnan(part[span])))
    return values, gaps


def _chunks(rows: RowSet) -> Iterator[tuple[slice, NDArray]]:
    step = max(8, CHUNK_VALUES // rows.values.shape[1])
    for start in range(0, len(rows), step):
        yield slice(start, start + step), rows.dense(slice(start, start + step))


def _moments(rows: RowSet, training: NDArray) -> NDArray:
    """Return each feature's count, mean and sum of squared deviations, over the training rows."""
    count, mean, squares = moments = np.zeros((3, rows.values.shape[1]))
    empty = np.ones(len(count), dtype=bool)
    for span, chunk in _chunks(rows):
        weight, gaps = training[span].astype(float), np.isnan(chunk)
        incomplete = gaps.any()
        empty &= gaps.all(axis=0) if incomplete else False
        added = weight @ ~gaps if incomplete else weight.sum()
        if incomplete:
            chunk[gaps] = 0
        own_mean = weight @ chunk / np.maximum(added, 1)
        chunk -= own_mean
        if incomplete:
            chunk[gaps] = 0
        # Chan's update, which loses nothing to an offset that is large beside the spread.
        step, share = own_mean - mean, added / np.maximum(count + added, 1)
        squares += weight @ np.square(chunk, out=chunk) + np.square(step) * share * count
        mean += step * share
        count += added
    if empty.any():
        name = (rows.features or range(len(empty)))[empty.argmax()]
        raise InputError(f"{rows.name}: column {name!r} has no values. Remove it from both sets.")
    return moments
