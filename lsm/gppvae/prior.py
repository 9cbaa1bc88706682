"""The Gaussian-process prior, f = -log p(Z), where each column of Z is N(0, V V^T + alpha I).

Z is (samples, latents) and V is (samples, rank). Everything is linear in the samples. With the
weights W ~ N(0, I) of Z = V W + noise, the posterior of each column of W is N(M, Sigma).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    mean: Tensor  # M, (rank, latents)
    covariance: Tensor  # Sigma, (rank, rank)
    log_det: Tensor  # log |Sigma|

    def kl(self) -> Tensor:
        """Return KL(posterior || prior) of all the weights, in nats."""
        rank, latents = self.mean.shape
        return (self.mean.square().sum() + latents * (self.covariance.trace() - rank - self.log_det)) / 2


class Taylor(NamedTuple):
    """f and its derivatives, at one value of Z, V and alpha."""

    value: Tensor
    by_latents: Tensor  # a = df/dZ
    by_factor: Tensor  # B = df/dV
    by_noise: Tensor  # c = df/dalpha


def posterior_weights(gram: Tensor, projection: Tensor, noise: Tensor) -> Weights:
    """Return the posterior from V^T V and V^T Z. Pass float64: float32 loses tens of nats at small alpha."""
    rank = len(gram)
    cholesky = torch.linalg.cholesky_ex(gram + noise * torch.eye(rank).to(gram)).L
    log_det = rank * noise.log() - 2 * cholesky.diagonal().log().sum()
    inverse = torch.cholesky_inverse(cholesky.nan_to_num(1.0))
    return Weights(inverse @ projection, noise * inverse, log_det)


def taylor_coefficients(latents: Tensor, factor: Tensor, noise: Tensor) -> Taylor:
    (samples, dims), rank = latents.shape, factor.shape[1]
    weights = posterior_weights(factor.T @ factor, factor.T @ latents, noise)
    by_latents = (latents - factor @ weights.mean) / noise
    by_factor = dims * factor @ weights.covariance / noise - by_latents @ weights.mean.T
    by_noise = (dims * (samples - rank + weights.covariance.trace()) / noise - by_latents.square().sum()) / 2
    log_det = samples * noise.log() - weights.log_det
    value = ((by_latents * latents).sum() + dims * (log_det + samples * math.log(2 * math.pi))) / 2
    return Taylor(value, by_latents, by_factor, by_noise)


def linearised(taylor: Taylor, rows: Tensor, latents: Tensor, factor: Tensor, noise: Tensor) -> Tensor:
    """Return the share of `rows` in f. Over all rows the values add up to f, and the gradients to f's."""
    share = len(rows) / len(taylor.by_latents)
    linear = (taylor.by_latents[rows] * latents).sum() + (taylor.by_factor[rows] * factor).sum()
    linear = linear + share * taylor.by_noise * noise
    return share * taylor.value + linear - linear.detach()


def predict(weights: Weights, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Return V M, (samples, latents), and the diagonal of V Sigma V^T, (samples,)."""
    # Sigma is symmetric and fixed, so this product is also the gradient, and backward need not redo it.
    half_gradient = factor.detach() @ weights.covariance
    variance = ((2 * factor - factor.detach()) * half_gradient).sum(-1)
    return factor @ weights.mean, variance


def bound(latents: Tensor, predicted: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """Return each sample's term of an upper bound on f, to which `Weights.kl` is added once.

    `predicted` and `variance` are from `predict`. Where the weights were computed, the bound touches f.
    """
    dims = latents.shape[1]
    misfit = (latents - predicted).square().sum(-1) + dims * variance
    return misfit / (2 * noise) + dims / 2 * (2 * math.pi * noise).log()


def kronecker_rows(objects: Tensor, views: Tensor) -> Tensor:
    return (objects[:, :, None] * views[:, None, :]).flatten(1)
