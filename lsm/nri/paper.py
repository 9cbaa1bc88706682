"""The networks of Kipf et al. (2018). Axes are (objects or edges, sequences, ...).

Two departures. Layer normalisation replaces batch normalisation, so that a sequence's result depends
on neither its batch nor the number of devices. And a layer that takes a pair of objects is applied to
each object and then added, which gives the same function for much less work.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, linear, max_pool1d

from lsm.nri.graph import Graph


class PairLinear(nn.Linear):
    """A linear layer on [sender, receiver]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(2 * inputs, outputs)

    def forward(self, nodes: Tensor, graph: Graph) -> Tensor:  # type: ignore[override]
        if self.in_features < self.out_features // 4:
            # For narrow inputs it is cheaper to gather them than the outputs.
            return super().forward(torch.cat([graph.senders(nodes), graph.receivers(nodes)], dim=-1))
        of_sender, of_receiver = self.weight.chunk(2, dim=1)
        sent = graph.senders(linear(nodes, of_sender, self.bias))
        return sent.add_(graph.receivers(linear(nodes, of_receiver)))


class Finish(nn.Module):
    """The rest of a two-layer perceptron, after its first linear map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.second, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, first: Tensor) -> Tensor:
        return self.norm(elu(self.second(elu(first))))


class WholeTrajectory(nn.Module):
    """First edge embedding from a perceptron over each object's whole trajectory."""

    def __init__(self, frames: int, features: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(frames * features, width), Finish(width))
        self.pair, self.finish = PairLinear(width, width), Finish(width)

    def forward(self, states: Tensor, graph: Graph) -> Tensor:
        return self.finish(self.pair(self.embed(states.flatten(2)), graph))


class Convolution(nn.Module):
    """First edge embedding from convolutions over a pair's trajectories, pooled by attention."""

    SHORTEST = 14

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv1d(2 * features, width, 5), nn.Conv1d(width, width, 5)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.value = nn.Linear(width, 1), nn.Linear(width, width)
        self.finish = nn.Sequential(nn.Linear(width, width), Finish(width))

    def forward(self, states: Tensor, graph: Graph) -> Tensor:
        pairs = torch.cat([graph.senders(states), graph.receivers(states)], dim=-1)
        hidden = self.first_norm(self.first(pairs.flatten(0, 1).mT).relu().mT)
        hidden = self.second_norm(self.second(max_pool1d(hidden.mT, 2)).relu().mT)
        pooled = (self.attention(hidden).softmax(dim=1) * hidden).sum(1)
        return self.finish(self.value(pooled)).unflatten(0, pairs.shape[:2])


class Encoder(nn.Module):
    def __init__(self, embedding: nn.Module, width: int, types: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.node = nn.Sequential(nn.Linear(width, width), Finish(width))
        self.pair, self.skip = PairLinear(width, width), nn.Linear(width, width, bias=False)
        self.logits = nn.Sequential(Finish(width), nn.Linear(width, types))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        nn.init.normal_(self.logits.get_parameter("1.weight"), std=0.1 / math.sqrt(width))

    def forward(self, states: Tensor, graph: Graph) -> Tensor:
        """states: (objects, sequences, frames, features); result: logits, (edges, sequences, types)."""
        edges = self.embedding(states, graph)
        nodes = self.node(graph.gather(edges) / graph.objects)
        return self.logits(self.pair(nodes, graph) + self.skip(edges))

    def common_biases(self) -> list[Tensor]:
        """Return the weights that shift the logits of all edges alike."""
        return [self.logits.get_parameter(name) for name in ("0.norm.bias", "1.bias")]


class Messages(nn.Module):
    """m_j = sum_i sum_k z_ijk f_k([x_i, x_j]), with no network at all for a silent first type."""

    def __init__(self, inputs: int, width: int, types: int, silent_first: bool, activation: nn.Module) -> None:
        super().__init__()
        self.skipped, self.activation = int(silent_first), activation
        self.first = nn.ModuleList(PairLinear(inputs, width) for _ in range(self.skipped, types))
        self.second = nn.ModuleList(nn.Linear(width, width) for _ in range(self.skipped, types))

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Tensor:
        """nodes: (objects, sequences, stretches, inputs); edges: (edges, sequences, types)."""
        total = None
        for weight, first, second in zip(edges.unbind(-1)[self.skipped :], self.first, self.second, strict=True):
            hidden = self.activation(first(nodes.flatten(1, 2), graph).flatten(0, 1))
            messages = self.activation(second(hidden)).view(len(graph), *nodes.shape[1:3], second.out_features)
            weight = weight[..., None, None].to(messages.dtype)
            total = messages * weight if total is None else total.addcmul(messages, weight)
        assert total is not None
        return graph.gather(total)


def _output_network(inputs: int, width: int, features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, features)
    )


class MarkovChange(nn.Module):
    def __init__(self, features: int, width: int, types: int, silent_first: bool) -> None:
        super().__init__()
        self.messages = Messages(features, width, types, silent_first, nn.ReLU())
        self.output = _output_network(features + width, width, features)

    def forward(self, state: Tensor, edges: Tensor, graph: Graph) -> Tensor:
        return self.output(torch.cat([state, self.messages(state, edges, graph)], dim=-1))


class MarkovDecoder(nn.Module):
    """Runs a network that gives the change from one frame to the next."""

    def __init__(self, change: nn.Module) -> None:
        super().__init__()
        self.change = change

    def run(self, starts: Tensor, edges: Tensor, graph: Graph, steps: int) -> Tensor:
        """Feed the decoder its own output. The result has an axis of steps before the features."""
        state, predicted = starts, []
        for _ in range(steps):
            state = state + self.change(state, edges, graph)
            predicted.append(state)
        return torch.stack(predicted, dim=-2)

    def forward(self, states: Tensor, edges: Tensor, graph: Graph, steps: int) -> Tensor:
        """Predict each frame but the first, from a true state every `steps`. The stretches run together."""
        frames = states.shape[2] - 1
        predicted = self.run(states[:, :, :frames:steps], edges, graph, min(steps, frames))
        return predicted.flatten(2, 3)[:, :, :frames]

    def forecast(self, states: Tensor, edges: Tensor, graph: Graph, horizon: int) -> Tensor:
        return self.run(states[:, :, -1:], edges, graph, horizon)[:, :, 0]


class RecurrentDecoder(nn.Module):
    def __init__(self, features: int, width: int, types: int, silent_first: bool) -> None:
        super().__init__()
        self.width, self.heard_types = width, types - silent_first
        self.messages = Messages(width, width, types, silent_first, nn.Tanh())
        self.cell = nn.GRUCell(width + features, width)
        self.output = _output_network(width, width, features)

    def run(self, states: Tensor, edges: Tensor, graph: Graph, free_steps: int) -> Tensor:
        """Predict the frame after each true one, then `free_steps` more from the decoder's own output."""
        hidden = states.new_zeros(*states.shape[:2], self.width)
        scale = self.heard_types * graph.largest_in_degree
        predicted: list[Tensor] = []
        for frame in range(states.shape[2] + free_steps):
            state = states[:, :, frame] if frame < states.shape[2] else predicted[-1]
            heard = self.messages(hidden[:, :, None], edges, graph)[:, :, 0] / scale
            inputs = torch.cat([heard, state], dim=-1).flatten(0, 1)
            hidden = self.cell(inputs, hidden.flatten(0, 1)).view_as(hidden)
            predicted.append(state + self.output(hidden))
        return torch.stack(predicted, dim=2)

    def forward(self, states: Tensor, edges: Tensor, graph: Graph, steps: int) -> Tensor:
        """Predict each frame but the first, the last `steps` of them with no true state in between."""
        steps = min(steps, states.shape[2] - 1)
        return self.run(states[:, :, :-steps], edges, graph, steps - 1)

    def forecast(self, states: Tensor, edges: Tensor, graph: Graph, horizon: int) -> Tensor:
        return self.run(states, edges, graph, horizon - 1)[:, :, -horizon:]


def edge_kl(logits: Tensor, log_prior: Tensor) -> Tensor:
    """Return KL(q || p) summed over edges, in nats. logits: (edges, sequences, types); result: (sequences,)."""
    log_posterior = logits.log_softmax(dim=-1)
    return (log_posterior.exp() * (log_posterior - log_prior)).sum(dim=(0, 2))
