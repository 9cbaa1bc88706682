"""Scales of the states, taken from the training set alone."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Statistics come from at most about this many object-frames.
SAMPLE = 400_000
# A change that some feature explains this well has that feature as its velocity.
VELOCITY_CORRELATION = 0.95


def transitions(states: NDArray) -> NDArray[np.float64]:
    """Return the complete (previous, present, next) triples of (sequences, frames, objects, features)."""
    sample = states[:: max(1, states[..., 0].size // SAMPLE)].astype(np.float64)
    triples = np.stack([sample[:, :-2], sample[:, 1:-1], sample[:, 2:]], axis=-2)
    triples = triples.reshape(-1, 3, states.shape[-1])
    return triples[~np.isnan(triples).any(axis=(1, 2))]


def has_velocity(triples: NDArray) -> NDArray[np.bool_]:
    """Say for each feature whether its rate of change is another feature."""
    change, midpoint = triples[:, 2] - triples[:, 1], triples[:, 1:].mean(axis=1)
    change, midpoint = (part - part.mean(axis=0) for part in (change, midpoint))
    norms = np.outer(np.linalg.norm(change, axis=0), np.linalg.norm(midpoint, axis=0))
    return (change.T @ midpoint / np.maximum(norms, 1e-300)).max(axis=1) > VELOCITY_CORRELATION


def find_positions(triples: NDArray) -> list[int]:
    """Return the features that have a velocity, or all moving ones if none has."""
    driven = has_velocity(triples)
    return np.flatnonzero(driven if driven.any() else (triples[:, 2] != triples[:, 1]).any(axis=0)).tolist()


def fit_scaling(states: NDArray, positions: list[int]) -> dict[str, Tensor]:
    """Return what standardises states and their changes.

    The networks predict only what a linear `trend` leaves of a change. The trend sees the present
    state, and the last change of those positions that have no velocity among the features. It must not
    see other past changes, as last frame's force would explain this frame's with no edges at all.
    """
    triples = transitions(states)
    features = states.shape[-1]
    previous, present, following = triples.transpose(1, 0, 2)
    change = following - present
    mean, spread, change_spread = present.mean(axis=0), present.std(axis=0), _root_mean_square(change)
    moving = change_spread > 0
    if positions:
        # One scale for all coordinates keeps distances and directions true.
        spread[positions] = _root_mean_square(spread[positions])
        change_spread[positions] = _root_mean_square(change_spread[positions])
    spread, change_spread = (np.where(part > 0, part, 1.0) for part in (spread, change_spread))

    inputs = np.hstack([(present - mean) / spread, (present - previous) / change_spread])
    trend = np.zeros((2 * features, features))
    driven = has_velocity(triples)
    for feature in positions:
        target = change[:, feature]
        if driven[feature]:
            trend[:features, feature] = np.linalg.lstsq(inputs[:, :features], target, rcond=1e-6)[0]
        elif moving[feature]:
            last = inputs[:, features + feature]
            trend[features + feature, feature] = last @ target / max(last @ last, 1e-300)
    residual = change - inputs @ trend
    # Positions with their velocities make a complete state. Anything else needs the last change too.
    complete = bool(positions) and not trend[features:].any()
    # A change that the trend explains to the last digit must not have its rounding error magnified.
    residual_spread = np.maximum(_root_mean_square(residual), 1e-3 * change_spread)
    bend = _root_mean_square(change - (present - previous))
    scaling = {
        "mean": mean,
        "spread": spread,
        "change_spread": change_spread,
        "bend_spread": np.maximum(bend, 1e-3 * change_spread),
        "trend": trend,
        "needs_change": not complete,
        "residual_spread": residual_spread,
        "largest_change": np.abs(change).max(axis=0),
        "low": np.nanmin(states, axis=(0, 1, 2)),
        "high": np.nanmax(states, axis=(0, 1, 2)),
    }
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in scaling.items()}


def _root_mean_square(values: NDArray) -> NDArray:
    return np.sqrt(np.mean(values**2, axis=0))
