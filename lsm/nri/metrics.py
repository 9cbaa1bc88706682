"""Scoring edges against the truth, and the baselines of a forecast."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric

CONFIDENCE_BINS = 10


class EdgeAgreement(Metric):
    """Accuracy and calibration under the best naming of the types, chosen once for the whole data set."""

    full_state_update = False
    counts: Tensor
    confidence: Tensor

    def __init__(self, types: int, true_types: int) -> None:
        super().__init__()
        self.types, self.true_types = types, true_types
        counts = torch.zeros(CONFIDENCE_BINS, types, true_types, dtype=torch.float64)
        self.add_state("counts", counts, dist_reduce_fx="sum")
        self.add_state("confidence", torch.zeros(CONFIDENCE_BINS, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probability: Tensor, truth: Tensor, scored: Tensor) -> None:
        """probability: (..., types); truth and the mask `scored`: (...)."""
        confidence, predicted = probability.flatten(0, -2).double().max(-1)
        bins = (confidence * CONFIDENCE_BINS).long().clamp(0, CONFIDENCE_BINS - 1)
        weight = scored.flatten().double()
        self.counts.index_put_((bins, predicted, truth.flatten().long()), weight, accumulate=True)
        self.confidence.index_add_(0, bins, confidence * weight)

    def compute(self) -> dict[str, Tensor]:
        predicted, true = linear_sum_assignment(self.counts.sum(0).cpu().numpy(), maximize=True)
        correct, total = self.counts[:, predicted, true].sum(1), self.counts.sum()
        return {
            "edge_accuracy": correct.sum() / total,
            "edge_accuracy_majority": self.counts.sum((0, 1)).max() / total,
            "edge_calibration_error": (correct - self.confidence).abs().sum() / total,
        }


def auroc(linked: NDArray, scores: NDArray, counted: NDArray) -> float:
    """Return the area under the ROC curve over the edges that count, or NaN if they are all of one kind."""
    from sklearn.metrics import roc_auc_score

    if len(np.unique(linked[counted])) < 2:
        return math.nan
    return float(roc_auc_score(linked[counted], np.broadcast_to(scores, counted.shape)[counted]))


def cohens_kappa(first: Tensor, second: Tensor, types: int) -> float:
    joint = torch.bincount(first * types + second, minlength=types**2).view(types, types) / len(first)
    chance = joint.sum(0) @ joint.sum(1)
    return float((joint.trace() - chance) / (1 - chance))


def simple_forecasts(past: Tensor, horizon: int) -> dict[str, Tensor]:
    """past: (sequences, frames, objects, features); each result has `horizon` frames."""
    last, change = past[:, -1:], past[:, -1:] - past[:, -2:-1]
    steps = torch.arange(1, horizon + 1, device=past.device)[:, None, None]
    return {"last_frame": last.expand(-1, horizon, -1, -1), "constant_velocity": last + steps * change}


def linear_influence(states: NDArray) -> NDArray:
    """Return (sender, receiver) coefficient sizes of one first-order autoregression over all sequences."""
    objects, features = states.shape[2:]
    scaled = (states - np.nanmean(states, axis=(0, 1))) / (np.nanstd(states, axis=(0, 1, 2)) + 1e-12)
    before, after = (part.reshape(-1, objects * features) for part in (scaled[:, :-1], scaled[:, 1:]))
    complete = np.isfinite(before).all(axis=1) & np.isfinite(after).all(axis=1)
    weights = np.linalg.lstsq(before[complete], after[complete], rcond=None)[0]
    return np.linalg.norm(weights.reshape(objects, features, objects, features), axis=(1, 3))
