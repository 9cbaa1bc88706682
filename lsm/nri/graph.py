"""The ordered pairs that may interact, as a list of edges."""

import functools

import torch
from torch import Tensor


class Graph:
    """Edges sorted by receiver. Tensors over edges or objects have that axis first, where gathers are fast."""

    def __init__(self, objects: int, candidates: Tensor | None = None, device: torch.device | None = None):
        """candidates: (edges, 2) of sender and receiver, with no repeats; by default all pairs."""
        if candidates is None:
            candidates = (~torch.eye(objects, dtype=torch.bool)).nonzero()
        order = (candidates[:, 1] * objects + candidates[:, 0]).argsort()
        self.objects = objects
        self.sender, self.receiver = candidates[order].T.contiguous().to(device)
        self.in_degree = torch.bincount(self.receiver, minlength=objects)
        self.largest_in_degree = int(self.in_degree.max())

    def __len__(self) -> int:
        return len(self.sender)

    @functools.cached_property
    def reverse(self) -> Tensor:
        """The index of each edge's opposite, which must exist."""
        keys = self.receiver * self.objects + self.sender
        return torch.searchsorted(keys, self.sender * self.objects + self.receiver)

    def tied(self, values: Tensor, symmetric: bool) -> Tensor:
        """If `symmetric`, give both directions of an edge the values, (edges, ...), of one of them."""
        if not symmetric:
            return values
        return values[self.reverse.minimum(torch.arange(len(self), device=self.sender.device))]

    def senders(self, nodes: Tensor) -> Tensor:
        return nodes.index_select(0, self.sender)

    def receivers(self, nodes: Tensor) -> Tensor:
        return nodes.index_select(0, self.receiver)

    def gather(self, messages: Tensor) -> Tensor:
        """Sum (edges, ...) into (objects, ...) by receiver."""
        return messages.new_zeros(self.objects, *messages.shape[1:]).index_add(0, self.receiver, messages)

    @functools.cached_property
    def inboxes(self) -> list[tuple[Tensor, Tensor]]:
        """Group receivers whose in-degrees are within a factor of two, so that a hub costs the others nothing.

        Each group is its receivers, and their edges, (receivers, largest in-degree), padded with len(self).
        """
        starts, groups, degree = self.in_degree.cumsum(0) - self.in_degree, [], self.largest_in_degree
        while degree:
            receivers = ((self.in_degree <= degree) & (self.in_degree > degree // 2)).nonzero()[:, 0]
            place = torch.arange(degree, device=receivers.device)
            edges = (starts[receivers, None] + place).where(place < self.in_degree[receivers, None], len(self))
            groups.append((receivers, edges))
            degree = int(self.in_degree.where(self.in_degree <= degree // 2, 0).max())
        return groups
