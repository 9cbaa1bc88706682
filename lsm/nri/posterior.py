"""The posterior over edge types, scored by the decoder.

Given the decoder, the likelihood is a product over receivers. As messages add, one pass over the
edges scores every combination of a receiver's incoming types. This is exact for directed edges that
fit one block. Symmetry ties receivers together, by belief propagation; more edges than fit are taken
a block at a time, the others being held at their present belief.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from lsm.nri.dynamics import DEGREES_OF_FREEDOM
from lsm.nri.graph import Graph

MOST_COMBINATIONS = 512
# Where blocks are needed anyway, small ones swept again do more for the same time.
BLOCK_COMBINATIONS = 32
RELAXATION_STEPS = 12
# One direction's evidence is capped, so that two directions in conflict still give finite numbers.
MOST_EVIDENCE = 60.0


class Evidence(NamedTuple):
    """Divided by the noise scale, and zero in frames that are not known."""

    target: Tensor  # (objects, sequences, moving, frames)
    messages: Tensor  # (edges, sequences, types, moving, frames)


class EdgePosterior(NamedTuple):
    log_probability: Tensor  # (edges, sequences, types)
    choice: Tensor  # One-hot, of the same shape: a draw, or without noise the most probable types.


def weigh(target: Tensor, messages: Tensor, log_scale: Tensor, known: Tensor, graph: Graph) -> Evidence:
    weight = (-log_scale).exp() * known[..., None] / math.sqrt(DEGREES_OF_FREEDOM)
    weighted = messages * graph.receivers(weight)[..., None, :]
    return Evidence((target * weight).transpose(2, 3), weighted.permute(0, 1, 3, 4, 2))


def block_size(graph: Graph, types: int) -> int:
    degree = graph.largest_in_degree
    if degree * math.log(types) <= math.log(MOST_COMBINATIONS) + 1e-9:
        return degree
    return max(1, int(math.log(BLOCK_COMBINATIONS) / math.log(types) + 1e-9))


@torch.no_grad()
def infer_edges(
    evidence: Evidence,
    log_prior: Tensor,
    graph: Graph,
    symmetric: bool,
    sweeps: int,
    uniform: Tensor | None = None,
    sharpness: Tensor | float = 1.0,
) -> EdgePosterior:
    """log_prior: (edges, types). `sharpness` multiplies the log-likelihood.

    uniform: noise in (0, 1), shaped (edges, sequences), with which `choice` is a random draw.
    """
    types = log_prior.shape[-1]
    size = block_size(graph, types)
    single = size >= graph.largest_in_degree
    combinations = _combinations(size, types, evidence.target.device).to(evidence.target.dtype)
    # One more edge, which sends nothing, fills the blocks that are short.
    messages = pad(evidence.messages, (0, 0) * 4 + (0, 1)).flatten(3)
    prior = pad(log_prior, (0, 0, 0, 1))[:, None].expand(-1, messages.shape[1], -1)
    reverse = pad(graph.reverse, (0, 1), value=len(graph)) if symmetric else None
    target = evidence.target.flatten(2)
    likelihood = torch.zeros_like(prior)  # What its own receiver says of each edge.
    belief = prior.softmax(-1) if single else _relaxed_start(evidence, prior.softmax(-1), graph)
    residual = target if single else target - graph.gather((belief[..., None] * messages).sum(2)[:-1])
    choice = torch.empty_like(belief)

    table = None
    sweeps = 1 if single and not symmetric else sweeps
    for sweep in range(sweeps):
        for receivers, edges in graph.rounds(size, 0 if single else sweep):
            if table is None or not single:
                block = _by_block(messages[edges])
                unexplained = residual[receivers]
                if not single:
                    unexplained = unexplained + (_by_block(belief[edges])[..., None] * block).sum(2)
                table = sharpness * _log_likelihoods(unexplained, block, combinations, evidence.target.shape[2])
            incoming = _by_block((prior if reverse is None else prior + likelihood[reverse])[edges])
            scores = table + incoming @ combinations.T
            marginal = scores.double().softmax(-1) @ combinations.double()
            said = (marginal.clamp(min=1e-300).log().to(scores.dtype) - incoming).unflatten(-1, (size, types))
            said = said.log_softmax(-1).clamp(min=-MOST_EVIDENCE).transpose(1, 2)
            # Damping keeps belief propagation from oscillating around the graph's loops.
            likelihood[edges] = (likelihood[edges] + said) / 2 if single and sweep else said
            likelihood[-1] = 0
            weights = marginal.to(scores.dtype)
            if sweep == sweeps - 1:
                weights = _choose(scores, combinations, None if uniform is None else uniform[edges[:, 0]])
                choice[edges] = weights.unflatten(-1, (size, types)).transpose(1, 2)
            if not single:
                belief[edges] = weights.unflatten(-1, (size, types)).transpose(1, 2)
                residual[receivers] = unexplained - (weights[..., None] * block).sum(2)

    total = prior + (likelihood if reverse is None else likelihood + likelihood[reverse])
    return EdgePosterior(total[:-1].log_softmax(-1), choice[:-1])


def _log_likelihoods(target: Tensor, messages: Tensor, combinations: Tensor, moving: int) -> Tensor:
    """Return each combination's Student-t log-likelihood, up to a constant.

    target: (receivers, sequences, moving * frames); messages: (receivers, sequences, block * types,
    moving * frames); result: (receivers, sequences, combinations).
    """
    squares = (combinations @ messages).sub_(target[:, :, None]).square_()
    distance = squares.unflatten(-1, (moving, -1)).sum(-2)
    return distance.add_(1).log_().sum(-1) * (-(DEGREES_OF_FREEDOM + moving) / 2)


def _choose(scores: Tensor, combinations: Tensor, uniform: Tensor | None) -> Tensor:
    if uniform is None:
        return combinations[scores.argmax(-1)]
    below = (scores.softmax(-1).cumsum(-1) < uniform[..., None]).sum(-1)
    return combinations[below.clamp(max=len(combinations) - 1)]


def _relaxed_start(evidence: Evidence, prior: Tensor, graph: Graph) -> Tensor:
    """Return type weights from a ridge regression of each receiver's target on its messages.

    Blocks started from the prior mistake other blocks' messages for their own, and stay stuck there.
    Conjugate gradients keep the cost linear in the edges.
    """
    messages = evidence.messages
    residual = evidence.target - graph.gather((prior[:-1, ..., None, None] * messages).sum(2))
    # Frames of large error count less, as they do under the Student-t.
    weight = (1 + residual.square().sum(2, keepdim=True)).rsqrt()
    contrasts = ((messages - messages.mean(2, keepdim=True)) * graph.receivers(weight)[:, :, None]).flatten(3)
    ridge = 0.05
    diagonal = contrasts.square().sum(-1) + ridge

    def project(nodes: Tensor) -> Tensor:
        return (contrasts * graph.receivers(nodes)[:, :, None]).sum(-1)

    def inner(left: Tensor, right: Tensor) -> Tensor:
        return graph.receivers(graph.gather((left * right).sum(-1, keepdim=True))) + 1e-20

    remainder = project((residual * weight).flatten(2))
    shift, direction = torch.zeros_like(remainder), remainder / diagonal
    size = inner(remainder, direction)
    for _ in range(RELAXATION_STEPS):
        image = project(graph.gather((direction[..., None] * contrasts).sum(2))) + ridge * direction
        step = size / inner(direction, image)
        shift, remainder = shift + step * direction, remainder - step * image
        size, old_size = inner(remainder, remainder / diagonal), size
        direction = remainder / diagonal + size / old_size * direction
    weights = (prior + pad(shift, (0, 0, 0, 0, 0, 1))).clamp(min=1e-6)
    return weights / weights.sum(-1, keepdim=True)


def _by_block(values: Tensor) -> Tensor:
    """(receivers, block, sequences, types, ...) to (receivers, sequences, block * types, ...)."""
    return values.transpose(1, 2).flatten(2, 3)


@functools.cache
def _combinations(size: int, types: int, device: torch.device) -> Tensor:
    """Return every assignment of types to a block, one-hot, as (combinations, size * types)."""
    with torch.inference_mode(False):
        assignments = torch.tensor(list(itertools.product(range(types), repeat=size)), device=device)
        return one_hot(assignments, types).flatten(1)
