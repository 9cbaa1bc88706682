"""Sums across processes. With one process each is the identity."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_in_place(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over processes, in a single exchange."""
    if rank_and_size()[1] == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def whole_batch(mine: Tensor, size: int) -> Tensor:
    """Join the processes' slices, as `tensor_split` cut them, of a batch of `size` rows."""
    rank, processes = rank_and_size()
    if processes == 1:
        return mine
    whole = mine.new_zeros(size, *mine.shape[1:])
    whole.tensor_split(processes)[rank].copy_(mine)
    dist.all_reduce(whole)
    return whole


def largest(values: list[int], device: torch.device) -> list[int]:
    """Return each value's maximum over processes, so that all take the same decision."""
    if rank_and_size()[1] == 1:
        return values
    shared = torch.tensor(values, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()
