"""The posterior over edge types, scored by the decoder.

Given the decoder, the likelihood is a product over receivers, so each receiver's incoming edges, its
inbox, have a posterior of their own. Symmetry ties the inboxes together, by belief propagation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lsm.nri.dynamics import DEGREES_OF_FREEDOM
from lsm.nri.graph import Graph
from lsm.nri.inbox import Enumeration, Propagation

MOST_COMBINATIONS = 512
# One direction's evidence is capped, so that two directions in conflict still give finite numbers.
MOST_EVIDENCE = 60.0


class Evidence(NamedTuple):
    """Divided by the noise scale and the root of its degrees of freedom, and zero in unknown frames."""

    target: Tensor  # (objects, sequences, moving, frames)
    messages: Tensor  # (edges, sequences, types, moving, frames)


class EdgePosterior(NamedTuple):
    log_probability: Tensor  # (edges, sequences, types)
    choice: Tensor  # One-hot, of the same shape: a draw, or without noise the most probable types.


def weigh(target: Tensor, messages: Tensor, log_scale: Tensor, known: Tensor, graph: Graph) -> Evidence:
    weight = (-log_scale).exp() * known[..., None] / math.sqrt(DEGREES_OF_FREEDOM)
    weighted = messages * graph.receivers(weight)[..., None, :]
    return Evidence((target * weight).transpose(2, 3), weighted.permute(0, 1, 3, 4, 2))


@torch.no_grad()
def infer_edges(
    evidence: Evidence, log_prior: Tensor, graph: Graph, symmetric: bool, sweeps: int, uniform: Tensor | None = None
) -> EdgePosterior:
    """log_prior: (edges, types). With `uniform`, noise shaped (edges, sequences), `choice` is a random draw."""
    types = log_prior.shape[-1]
    # One more edge, which sends nothing, fills the inboxes that are short.
    messages = pad(evidence.messages, (0, 0) * 4 + (0, 1))
    prior = pad(log_prior, (0, 0, 0, 1))[:, None].expand(-1, messages.shape[1], -1)
    inboxes = []
    for receivers, edges in graph.inboxes:
        method = Enumeration if types ** edges.shape[1] <= MOST_COMBINATIONS else Propagation
        inboxes.append((edges, method(evidence.target[receivers], messages[edges].transpose(1, 2))))

    said = torch.zeros_like(prior)  # What its own receiver says of each edge.
    incoming = prior
    for sweep in range(sweeps):
        if symmetric and sweep:
            incoming = prior + pad(said[graph.reverse], (0, 0, 0, 0, 0, 1))
        for edges, inbox in inboxes:
            exact = isinstance(inbox, Enumeration)
            if symmetric or not exact or not sweep:
                new = inbox.log_likelihood(incoming[edges].transpose(1, 2)).transpose(1, 2)
                new = new.log_softmax(-1).clamp(min=-MOST_EVIDENCE).to(said)
                # Damping keeps belief propagation from oscillating around the graph's loops.
                said[edges] = (said[edges] + new) / 2 if sweep and exact else new

    choice = torch.empty_like(said)
    for edges, inbox in inboxes:
        noise = None if uniform is None else pad(uniform, (0, 0, 0, 1))[edges].transpose(1, 2)
        choice[edges] = inbox.choose(noise).transpose(1, 2).to(choice)
    total = prior[:-1] + (said[:-1] + said[graph.reverse] if symmetric else said[:-1])
    return EdgePosterior(total.log_softmax(-1), choice[:-1])
