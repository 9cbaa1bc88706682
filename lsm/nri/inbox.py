"""Two ways to the posterior of the edges into one receiver, whose messages add.

Both take a target, (receivers, sequences, moving, frames), and messages, (receivers, sequences, edges,
types, moving, frames), scaled so that the log-likelihood is a multiple of -sum log(1 + |error|^2) over
frames. `log_likelihood` takes the edges' log priors, (receivers, sequences, edges, types), and returns
what to add to each for its marginal posterior. `choose` then gives one joint assignment, one-hot.
"""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from lsm.nri.dynamics import DEGREES_OF_FREEDOM

ITERATIONS = 4
DAMPING = 0.5
LEAST_VARIANCE = 1e-7


class Enumeration:
    """Exact: one product scores every combination of types."""

    def __init__(self, target: Tensor, messages: Tensor) -> None:
        self.shape, (moving, frames) = messages.shape[2:4], target.shape[2:]
        self.combinations = _combinations(*self.shape, target.device).to(target.dtype)
        errors = (self.combinations @ messages.flatten(4).flatten(2, 3)).sub_(target.flatten(2)[:, :, None])
        distance = errors.square_().unflatten(-1, (moving, frames)).sum(-2)
        self.table = distance.add_(1).log_().sum(-1) * (-(DEGREES_OF_FREEDOM + moving) / 2)

    def log_likelihood(self, log_prior: Tensor) -> Tensor:
        self.probability = (self.table + log_prior.flatten(2) @ self.combinations.T).double().softmax(-1)
        marginal = self.probability @ self.combinations.double()
        return marginal.clamp(min=1e-300).log().unflatten(-1, self.shape) - log_prior

    def choose(self, uniform: Tensor | None) -> Tensor:
        return self.combinations[_pick(self.probability, None if uniform is None else uniform[..., 0])].unflatten(
            -1, self.shape
        )


class Propagation:
    """Expectation propagation (Minka, 2001), for more combinations than can be listed.

    The unknowns are an indicator for each edge and type but the first. Each has a Gaussian stand-in, its
    site, for being 0 or 1, which leaves a linear regression. That keeps what changing a few edges at a
    time loses: many senders' messages are nearly collinear, and only all together tell them apart.
    """

    def __init__(self, target: Tensor, messages: Tensor) -> None:
        self.shape, self.moving = (messages.shape[2], messages.shape[3] - 1), target.shape[2]
        self.target = (target - messages[:, :, :, 0].sum(2)).flatten(2).double()
        self.design = (messages[:, :, :, 1:] - messages[:, :, :, :1]).flatten(4).flatten(2, 3).double()
        self.weight = torch.full_like(self.target, DEGREES_OF_FREEDOM + self.moving)
        self.site_precision: Tensor | None = None

    def log_likelihood(self, log_prior: Tensor) -> Tensor:
        self.log_prior = log_prior.double()
        if self.site_precision is None:
            mean = self.log_prior.softmax(-1)[..., 1:].flatten(2)
            self.site_precision = 1 / (mean * (1 - mean)).clamp(min=LEAST_VARIANCE)
            self.site_shift = mean * self.site_precision
        for _ in range(ITERATIONS):
            weighted = self.design * self.weight[:, :, None]
            system = weighted @ self.design.mT + self.site_precision.diag_embed()
            self.covariance = torch.linalg.inv_ex(system).inverse
            self.mean = (self.covariance @ (weighted @ self.target[..., None] + self.site_shift[..., None]))[..., 0]
            self.sites = self.site_precision, self.site_shift
            self._reweigh()

            precision, shift = self._cavity(slice(None), self.covariance.diagonal(dim1=2, dim2=3), self.mean)
            evidence = pad((shift - precision / 2).unflatten(-1, self.shape), (1, 0))
            mean = (self.log_prior + evidence).softmax(-1)[..., 1:].flatten(2)
            # Moving the moments only part of the way keeps a site from growing certain in one leap.
            old_variance = self.covariance.diagonal(dim1=2, dim2=3)
            variance = torch.lerp(mean * (1 - mean), old_variance, DAMPING).clamp(min=LEAST_VARIANCE)
            mean = torch.lerp(mean, self.mean, DAMPING)
            self.site_precision = (1 / variance - precision).clamp(min=1)
            self.site_shift = mean * (self.site_precision + precision) - shift
        return evidence

    def _reweigh(self) -> None:
        """Give frames of large error less weight, as the Student-t does."""
        error = (self.target - (self.mean[:, :, None] @ self.design)[:, :, 0]).unflatten(-1, (self.moving, -1))
        weight = (DEGREES_OF_FREEDOM + self.moving) / (1 + error.square().sum(2, keepdim=True))
        self.weight = weight.expand_as(error).flatten(2)

    def _cavity(self, which: slice, variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return what everything but its own site says of an indicator: a precision, and that times a mean."""
        precision, shift = self.sites
        return (1 / variance - precision[..., which]).clamp(min=0), mean / variance - shift[..., which]

    def choose(self, uniform: Tensor | None) -> Tensor:
        """Fix one edge after another, each time conditioning the rest on it."""
        (edges, free), mean, covariance, chosen = self.shape, self.mean, self.covariance, []
        for edge in range(edges):
            variance = covariance.diagonal(dim1=2, dim2=3)[..., :free].clamp(min=1e-300)
            precision, shift = self._cavity(slice(edge * free, (edge + 1) * free), variance, mean[..., :free])
            probability = (self.log_prior[:, :, edge] + pad(shift - precision / 2, (1, 0))).softmax(-1)
            chosen.append(one_hot(_pick(probability, None if uniform is None else uniform[..., edge]), free + 1))
            for value in chosen[-1][..., 1:].unbind(-1):
                gain = covariance[..., 1:, 0] / covariance[..., :1, 0].clamp(min=1e-300)
                mean = mean[..., 1:] + gain * (value - mean[..., 0])[..., None]
                covariance = covariance[..., 1:, 1:] - gain[..., None] * covariance[..., :1, 1:]
        return torch.stack(chosen, dim=2)


def _pick(probability: Tensor, uniform: Tensor | None) -> Tensor:
    if uniform is None:
        return probability.argmax(-1)
    return (probability.cumsum(-1) < uniform[..., None]).sum(-1).clamp(max=probability.shape[-1] - 1)


@functools.cache
def _combinations(edges: int, types: int, device: torch.device) -> Tensor:
    """Return every assignment of types to the edges, one-hot, as (combinations, edges * types)."""
    with torch.inference_mode(False):
        assignments = torch.tensor(list(itertools.product(range(types), repeat=edges)), device=device)
        return one_hot(assignments, types).flatten(1)
