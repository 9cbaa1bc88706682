"""Sums across processes. With one process each is the identity."""

import contextlib
import os
import sys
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


def whole_batch(mine: Sequence[Tensor], size: int) -> list[Tensor]:
    """Join the processes' slices, as `Loader` dealt them, of tensors with `size` rows in all."""
    rank, processes = rank_and_size()
    if processes == 1:
        return list(mine)
    # In float64 they share one exchange, and indices stay exact.
    wholes = [part.new_zeros(size, *part.shape[1:], dtype=torch.float64) for part in mine]
    for whole, part in zip(wholes, mine, strict=True):
        whole[rank::processes].copy_(part)
    sum_in_place(wholes)
    return [whole.to(part.dtype) for whole, part in zip(wholes, mine, strict=True)]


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
def in_company(processes: int) -> Iterator[None]:
    """Report the loss of another process plainly, and leave the group at the end."""
    if processes > 1 and sys.platform == "linux":
        # When all cores are busy, Gloo's thread preempts the one whose lock it needs, and spins for 4 ms.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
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
