"""The default decoder: an object's next change is its own part plus a message from each sender.

    change_j = trend(x_j) + own(x_j) + sum_i message_{z_ij}(x_i, x_j) + scale_j * Student-t noise

Nothing here knows a force law. Axes are (objects or edges, sequences, frames, ...).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from lsm.nri.graph import Graph

# Frames that a prediction sees: the present one and two before it.
HISTORY = 3
# Close encounters give residuals that a Gaussian would chase at the cost of every other frame.
DEGREES_OF_FREEDOM = 3.0
# The floor of the noise scale, in units of the residual's spread, and its learning speed.
MIN_LOG_SCALE, SCALE_SPEED = -9.0, 3.0
USUAL_SENDERS = 8


class Prediction(NamedTuple):
    """In units of the residual's spread, over the features that move."""

    own: Tensor  # (objects, sequences, frames, moving)
    messages: Tensor  # (edges, sequences, frames, types, moving); zero where an end is absent
    log_scale: Tensor  # (objects, sequences, frames, moving)
    trend: Tensor  # (objects, sequences, frames, features), in the data's units
    present: Tensor  # (objects, sequences, frames): seen in the frames that its state needs


class Dynamics(nn.Module):
    """With `types` 0 there are no messages, which is the model without edges."""

    mean: Tensor
    spread: Tensor
    change_spread: Tensor
    bend_spread: Tensor
    trend: Tensor
    residual_spread: Tensor
    largest_change: Tensor
    moving: Tensor
    positions: Tensor
    audible: Tensor
    refined: Tensor

    def __init__(self, scaling: dict[str, Tensor], positions: list[int], types: int, width: int) -> None:
        super().__init__()
        for name in scaling.keys() - {"needs_change"}:
            self.register_buffer(name, scaling[name].clone(), persistent=False)
        self.needs_change = bool(scaling["needs_change"])
        self.register_buffer("moving", self.largest_change.nonzero()[:, 0], persistent=False)
        self.register_buffer("positions", torch.tensor(positions, dtype=torch.long), persistent=False)
        # Training raises these from 0: which types send messages, and the weight of the refinements
        # (a noise scale that depends on the state, and history beyond what the state needs).
        self.register_buffer("audible", torch.ones(types))
        self.register_buffer("refined", torch.ones(()))
        self.types = types
        features, moving, node_width = len(self.mean), len(self.moving), 2 * width
        node_inputs = 3 * features + 3
        self.node = nn.Sequential(
            nn.Linear(node_inputs, node_width), nn.SiLU(), nn.Linear(node_width, node_width), nn.SiLU()
        )
        self.own = _zeroed(nn.Linear(node_width, 2 * moving))
        self.own_linear = _zeroed(nn.Linear(node_inputs, moving, bias=False))
        self.log_scale = nn.Parameter(torch.zeros(moving))
        if types:
            pair_inputs = 2 * features + (len(positions) + 3 if positions else 0)
            self.message = MessageNetwork(node_width, pair_inputs, width, types, moving)

    def forward(self, recent: Tensor, graph: Graph) -> Prediction:
        """recent: (objects, sequences, frames, HISTORY, features), oldest first, with NaN for gaps."""
        oldest, previous, state = recent.unbind(-2)
        seen = recent.isfinite().all(-1)
        present = seen[..., 2] & seen[..., 1] if self.needs_change else seen[..., 2]
        change = state - previous
        change_weight = seen[..., 1:].all(-1, keepdim=True) * (1.0 if self.needs_change else self.refined)
        bend_weight = seen.all(-1, keepdim=True) * self.refined
        scaled = torch.cat([(state - self.mean) / self.spread, change / self.change_spread], dim=-1).nan_to_num()
        trend = (scaled[..., None] * self.trend).sum(-2)
        features = len(self.mean)
        # asinh keeps the jump of a close encounter from swamping the other inputs.
        motion = torch.cat([scaled[..., :features], scaled[..., features:].asinh() * change_weight], dim=-1)
        bend = ((change - (previous - oldest)) / self.bend_spread).nan_to_num().asinh() * bend_weight
        # A sender that has just dropped out of sight still acts, which the noise scale has to allow for.
        unseen_senders = graph.gather(graph.senders(seen.any(-1) & ~present).to(state.dtype))[..., None]
        inputs = torch.cat([motion, bend, change_weight, bend_weight, unseen_senders.clamp(max=1)], dim=-1)

        hidden = self.node(inputs)
        own, own_spread = self.own(hidden).to(recent.dtype).chunk(2, dim=-1)
        own = own + self.own_linear(inputs)
        variance = (2 * own_spread).clamp(-20, 20).exp()
        if self.types:
            messages, pair_spread = self.message(hidden, self._pair_inputs(motion, trend, graph), graph)
            linked = (graph.senders(present) & graph.receivers(present))[..., None]
            messages = messages * (linked * self.audible)[..., None]
            # The scale ignores the edge types, so that it can be shared by all their combinations.
            pair_variance = graph.gather((2 * pair_spread).clamp(max=20).exp() * linked)
            variance = (variance + pair_variance / USUAL_SENDERS) / 2
        else:
            messages = own.new_zeros(0, *own.shape[1:-1], 0, own.shape[-1])
        log_scale = SCALE_SPEED * self.log_scale + self.refined * variance.log() / 2
        log_scale = MIN_LOG_SCALE + nn.functional.softplus(log_scale - MIN_LOG_SCALE)
        return Prediction(own, messages, log_scale, trend, present)

    def _pair_inputs(self, motion: Tensor, trend: Tensor, graph: Graph) -> Tensor:
        relative = graph.senders(motion) - graph.receivers(motion)
        if not len(self.positions):
            return relative
        velocity = (trend / self.change_spread)[..., self.positions].asinh()
        offset, drift = relative[..., self.positions], graph.senders(velocity) - graph.receivers(velocity)
        distance = (offset.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        direction = offset / distance
        approach = (direction * drift).sum(-1, keepdim=True)
        speed = (drift.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return torch.cat([relative, direction, distance.log(), approach, speed], dim=-1)

    def target(self, prediction: Prediction, state: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the messages must explain, zero where it is unknown, and where it is known."""
        residual = ((following - state - prediction.trend) / self.residual_spread)[..., self.moving]
        known = prediction.present & residual.isfinite().all(-1)
        return (residual.nan_to_num() - prediction.own) * known[..., None], known

    def advance(self, prediction: Prediction, state: Tensor, extra: Tensor | float) -> Tensor:
        """Return the next state, given the sum of the messages and any noise. Absent objects give NaN."""
        residual = (prediction.own + extra) * self.residual_spread[self.moving]
        change = prediction.trend.index_add(-1, self.moving, residual)
        # Far from the training data a rollout can feed on its own errors without bound.
        change = change.clamp(-2 * self.largest_change, 2 * self.largest_change)
        return (state + change).where(prediction.present[..., None], math.nan)


class MessageNetwork(nn.Module):
    """A gate that is non-linear in the pair, times a term that is linear in it or a product of its ends.

    The linear term carries forces along an offset; the product carries couplings such as that of phases.
    """

    def __init__(self, node_width: int, pair_inputs: int, width: int, types: int, moving: int) -> None:
        super().__init__()
        self.types = types
        channels = 2 * width // 3
        self.as_sender, self.as_receiver = (nn.Linear(node_width, width) for _ in range(2))
        self.sender_factor, self.receiver_factor = (nn.Linear(node_width, channels) for _ in range(2))
        self.pair = nn.Linear(pair_inputs, width, bias=False)
        self.pair_factor = nn.Linear(pair_inputs, channels, bias=False)
        self.hidden = nn.Linear(width, width)
        self.gate = nn.Linear(width, channels)
        self.magnitudes = _zeroed(nn.Linear(width, 2))
        self.output = nn.Linear(channels, types * moving, bias=False)
        with torch.no_grad():
            self.gate.bias.fill_(0.5)
            self.output.weight[:moving] = 0
            for layer in (self.as_sender, self.as_receiver):
                layer.weight *= 0.1

    def forward(self, nodes: Tensor, pairs: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return each type's message, and the log of the pair's contribution to the noise scale."""
        first = self.pair(pairs) + graph.senders(self.as_sender(nodes))
        hidden = silu(self.hidden(silu(first.add_(graph.receivers(self.as_receiver(nodes))))))
        ends = graph.senders(self.sender_factor(nodes)), graph.receivers(self.receiver_factor(nodes))
        carrier = torch.addcmul(self.pair_factor(pairs), *ends)
        log_spread, log_strength = self.magnitudes(hidden).to(pairs.dtype).chunk(2, dim=-1)
        # The exponential lets one network span the decades between near and far pairs.
        messages = self.output(self.gate(hidden) * carrier) * log_strength.clamp(max=5).exp()
        return messages.unflatten(-1, (self.types, -1)), log_spread


def chosen_messages(prediction: Prediction, edges: Tensor, graph: Graph) -> Tensor:
    """Sum each receiver's messages. edges: (edges, sequences, frames or 1, types), one-hot or weights."""
    return graph.gather((prediction.messages * edges[..., None]).sum(-2))


def negative_log_likelihood(error: Tensor, log_scale: Tensor) -> Tensor:
    """Return -log of the multivariate Student-t density with a diagonal scale, over the last axis."""
    dims, freedom = error.shape[-1], DEGREES_OF_FREEDOM
    constant = math.lgamma(freedom / 2) - math.lgamma((freedom + dims) / 2) + dims / 2 * math.log(freedom * math.pi)
    distance = (error * (-log_scale).exp()).square().sum(-1)
    return (freedom + dims) / 2 * (distance / freedom).log1p() + log_scale.sum(-1) + constant


def recent_frames(states: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return the history up to each of `frames`, (sequences, count), and the state after it.

    states: (sequences, frames, objects, features). The results have objects first.
    """
    padded = nn.functional.pad(states, (0, 0, 0, 0, HISTORY - 1, 1), value=math.nan)
    spans = frames[..., None] + torch.arange(HISTORY + 1, device=frames.device)
    picked = padded[torch.arange(len(states), device=frames.device)[:, None, None], spans]
    picked = picked.permute(3, 0, 1, 2, 4).contiguous()
    return picked[..., :HISTORY, :], picked[..., HISTORY, :]


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
