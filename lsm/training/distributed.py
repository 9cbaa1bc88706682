"""Sums across processes. With one process each is the identity."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lsm.errors import TrainingError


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


class HostVote:
    """Lets all processes take one decision. Through NCCL, reading it would make the host wait for its GPU."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo") if rank_and_size()[1] > 1 else None

    def largest(self, values: list[int]) -> list[int]:
        if self.group is None:
            return values
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()


@contextlib.contextmanager
def in_company() -> Iterator[None]:
    """Report the loss of another process plainly, and leave the group at the end."""
    try:
        yield
    except RuntimeError as error:
        # Gloo raises no error of its own kind.
        if isinstance(error, dist.DistError) or (dist.is_initialized() and "gloo/transport" in str(error)):
            raise TrainingError(
                f"Another process of this run stopped or cannot be reached ({str(error).splitlines()[0]}). "
                "The last checkpoint is intact: run the command again."
            ) from error
        raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
