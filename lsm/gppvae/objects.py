"""Sums over each object's samples, from which the prior's posterior follows with no other pass.

A row of V is the Kronecker product of an object's factor x and a view's factor phi.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lsm.gppvae.prior import Weights, posterior_weights

# Objects handled at once, which bounds the temporary (objects, rank, rank) arrays.
CHUNK = 4096


class ObjectSums(NamedTuple):
    gram: Tensor  # sum of phi phi^T, (objects, view rank, view rank), in float64
    projection: Tensor  # sum of phi z^T, (objects, view rank, latents)

    @classmethod
    def zeros(cls, objects: int, view_rank: int, latents: int, like: Tensor) -> "ObjectSums":
        gram = like.new_zeros(objects, view_rank, view_rank, dtype=torch.float64)
        return cls(gram, like.new_zeros(objects, view_rank, latents))

    def add(self, objects: Tensor, views: Tensor, latents: Tensor) -> None:
        exact = views.double()
        self.gram.index_add_(0, objects, exact[:, :, None] * exact[:, None, :])
        self.projection.index_add_(0, objects, views[:, :, None] * latents[:, None, :])

    def seen(self) -> Tensor:
        return self.gram.flatten(1).any(1)


def fit_weights(sums: ObjectSums, factors: Tensor, noise: Tensor) -> Weights:
    """Return the posterior of the weights, in float64. factors: (objects, object rank)."""
    object_rank, (_, view_rank, latents) = factors.shape[1], sums.projection.shape
    gram = sums.gram.new_zeros(object_rank**2, view_rank**2)
    projection = sums.gram.new_zeros(object_rank, view_rank * latents)
    for x, view_gram, view_projection in zip(*(part.split(CHUNK) for part in (factors, *sums)), strict=True):
        x = x.double()
        gram.addmm_((x[:, :, None] * x[:, None, :]).flatten(1).T, view_gram.flatten(1))
        projection.addmm_(x.T, view_projection.flatten(1).double())
    gram = gram.view(object_rank, object_rank, view_rank, view_rank).transpose(1, 2)
    rank = object_rank * view_rank
    return posterior_weights(gram.reshape(rank, rank), projection.view(rank, latents), noise.double())


def fit_factors(sums: ObjectSums, weights: Weights, noise: Tensor, known: Tensor) -> Tensor:
    """Return each object's most probable factor given the weights: a ridge regression.

    The prior is a Gaussian with the mean and covariance of the `known` factors, so an object with few
    samples is drawn towards the others.
    """
    object_rank, (_, view_rank, latents) = known.shape[1], sums.projection.shape
    known, mean, noise = known.double(), weights.mean.double(), noise.double()
    second_moment = mean @ mean.T + latents * weights.covariance.double()
    by_view_pair = second_moment.view(object_rank, view_rank, object_rank, view_rank).permute(1, 3, 0, 2)
    by_view_pair = by_view_pair.reshape(view_rank**2, object_rank**2)
    centre = known.mean(0)
    spread = (known - centre).T @ (known - centre) / len(known)
    precision = noise * torch.linalg.inv(spread + 0.01 * known.square().mean() * torch.eye(object_rank).to(known))
    factors = []
    for view_gram, view_projection in zip(*(part.split(CHUNK) for part in sums), strict=True):
        system = (view_gram.flatten(1) @ by_view_pair).view(-1, object_rank, object_rank) + precision
        target = view_projection.flatten(1).double() @ mean.view(object_rank, -1).T + precision @ centre
        factors.append(torch.cholesky_solve(target[..., None], torch.linalg.cholesky_ex(system).L)[..., 0])
    return torch.cat(factors)


class Posterior(nn.Module):
    """All that a prediction needs: each object's factor, and the posterior of the weights."""

    def __init__(self, objects: int, object_rank: int, view_rank: int, latents: int) -> None:
        super().__init__()
        rank = object_rank * view_rank
        self.factors = nn.Buffer(torch.zeros(objects, object_rank))
        self.mean, self.covariance = nn.Buffer(torch.zeros(rank, latents)), nn.Buffer(torch.zeros(rank, rank))
        self.log_det, self.kl = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def weights(self) -> Weights:
        return Weights(self.mean, self.covariance, self.log_det)

    def store(self, factors: Tensor, weights: Weights) -> None:
        for buffer, value in zip(
            (self.factors, *self.weights(), self.kl), (factors, *weights, weights.kl()), strict=True
        ):
            buffer.copy_(value)
