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
        self._rounds: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    def __len__(self) -> int:
        return len(self.sender)

    @functools.cached_property
    def reverse(self) -> Tensor:
        """The index of each edge's opposite, which must exist."""
        keys = self.receiver * self.objects + self.sender
        return torch.searchsorted(keys, self.sender * self.objects + self.receiver)

    def senders(self, nodes: Tensor) -> Tensor:
        return nodes.index_select(0, self.sender)

    def receivers(self, nodes: Tensor) -> Tensor:
        return nodes.index_select(0, self.receiver)

    def gather(self, messages: Tensor) -> Tensor:
        """Sum (edges, ...) into (objects, ...) by receiver."""
        return messages.new_zeros(self.objects, *messages.shape[1:]).index_add(0, self.receiver, messages)

    def rounds(self, block_size: int, variant: int) -> list[tuple[Tensor, Tensor]]:
        """Cut each receiver's edges into blocks, in an order that `variant` shuffles.

        Round r holds the receivers that have an r-th block, and those blocks, shaped
        (receivers, block_size) and padded with the index len(self).
        """
        if (block_size, variant) not in self._rounds:
            jitter = torch.rand(len(self), generator=torch.Generator().manual_seed(variant), dtype=torch.float64)
            order = (self.receiver + jitter.to(self.receiver.device)).argsort()
            starts = self.in_degree.cumsum(0) - self.in_degree
            rounds = []
            for offset in range(0, self.largest_in_degree, block_size):
                receivers = (self.in_degree > offset).nonzero()[:, 0]
                place = offset + torch.arange(block_size, device=order.device)
                edges = order[(starts[receivers, None] + place).clamp(max=len(self) - 1)]
                rounds.append((receivers, edges.where(place < self.in_degree[receivers, None], len(self))))
            self._rounds[block_size, variant] = rounds
        return self._rounds[block_size, variant]
