"""Metrics that count every row once, however the rows were divided."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


class Means(Metric):
    """Named means, each a sum over a count. A name that was never counted is left out."""

    full_state_update = False
    sums: Tensor
    counts: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        for state in ("sums", "counts"):
            self.add_state(state, torch.zeros(len(names), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, name: str, values: Tensor, present: Tensor | None = None) -> None:
        """Add `values`, or those where the broadcast mask `present` is true."""
        index = self.names.index(name)
        if present is None:
            self.counts[index] += values.numel()
        else:
            values = values.where(present, 0)
            self.counts[index] += present.expand_as(values).sum()
        self.sums[index] += values.sum(dtype=torch.float64)

    def compute(self) -> dict[str, Tensor]:
        means = self.sums / self.counts
        return {name: means[index] for index, name in enumerate(self.names) if self.counts[index] > 0}
