"""Classes as a user would write them."""

import math

import torch
from torch import nn


class Encoder(nn.Sequential):
    def __init__(self, shape, outputs, width=64):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), width), nn.GELU(), nn.Linear(width, outputs))


class Decoder(nn.Sequential):
    def __init__(self, inputs, shape):
        super().__init__(nn.Linear(inputs, math.prod(shape)), nn.Unflatten(1, shape))


class RationalQuadratic(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.log_shape = nn.Parameter(torch.zeros(()))

    def forward(self, left, right):
        squares = (left[:, None] - right).square().sum(-1)
        return (1 + squares / (2 * self.log_shape.exp())) ** -self.log_shape.exp()


class Rbf(nn.Module):
    def __init__(self, features):
        super().__init__()

    def forward(self, left, right):
        return (-(left[:, None] - right).square().sum(-1) / 2).exp()


class EdgeEncoder(nn.Linear):
    def __init__(self, frames, features, types):
        super().__init__(frames * features, types)

    def forward(self, states, graph):
        return super().forward((graph.senders(states) - graph.receivers(states)).flatten(2).square())


class Pull(nn.Linear):
    def __init__(self, features, types):
        super().__init__(features, features)

    def forward(self, state, edges, graph):
        return graph.gather(super().forward(graph.senders(state) - graph.receivers(state)) * edges[:, :, None, 1:2])
