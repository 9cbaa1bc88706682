"""Global batches, of which each process takes a slice. No row is repeated or dropped."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lsm.training.distributed import rank_and_size
from lsm.training.noise import seeded_generator

Content = TypeVar("Content")


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a tensor. A plain copy to a GPU would wait for all the work that is queued there."""
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")


def take_rows(content: Any, rows: Tensor) -> Any:
    """Return some rows of each tensor in a NamedTuple."""
    return content._make(
        part.index_select(0, send(rows, part.device)) if isinstance(part, Tensor) else part for part in content
    )


class Batch(Generic[Content]):
    """One process's slice, possibly empty, of a batch of `size` rows.

    `content` is a NamedTuple of tensors. It is None for a batch that a resumed run has already seen.
    """

    def __init__(self, content: Content, rows: Tensor, size: int, last: bool) -> None:
        self.content, self.rows, self.size, self.last = content, rows, size, last

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch[Content]":
        """Move to `device`, and convert float32, the type that data is kept in, to `dtype`."""

        def move(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            return send(part, device, dtype if part.dtype == torch.float32 else None)

        content: Any = self.content
        if content is not None:
            content = content._make(map(move, content))
        return Batch(content, send(self.rows, device), self.size, self.last)


class Shuffle(NamedTuple):
    seed: int
    epoch: int
    batches_done: int


class Loader(Generic[Content]):
    """Iterates over `strata`, groups of rows that each batch holds in the same proportion.

    `shuffle` is asked at the start of each pass where training stands; without it the rows keep
    their order. Batches are of nearly equal size, so none is left with a row or two.
    """

    def __init__(
        self,
        fetch: Callable[[Tensor], Content],
        strata: Sequence[Tensor],
        batch_size: int,
        shuffle: Callable[[], Shuffle] | None = None,
    ) -> None:
        self.fetch, self.strata, self.batch_size, self.shuffle = fetch, strata, batch_size, shuffle

    def __len__(self) -> int:
        return math.ceil(sum(map(len, self.strata)) / self.batch_size)

    def __iter__(self) -> Iterator[Batch[Content]]:
        strata, batches_done, count = self.strata, 0, len(self)
        if self.shuffle is not None:
            seed, epoch, batches_done = self.shuffle()
            generator = seeded_generator(seed, epoch, "order")
            strata = [rows[torch.randperm(len(rows), generator=generator)] for rows in strata]
        rank, processes = rank_and_size()
        # Dealing like cards keeps the strata's proportions and the batches' sizes even at once.
        order = torch.cat(list(strata))
        for index in range(count):
            if self.shuffle is None:
                rows = order[index * self.batch_size : (index + 1) * self.batch_size]
            else:
                rows = order[index::count]
            # Each process gets its share of every stratum too, as their rows may differ in cost.
            mine = rows[rank::processes].contiguous()
            content: Any = self.fetch(mine) if index >= batches_done else None
            yield Batch(content, mine, len(rows), last=index == count - 1)
