"""Rows of both sets, and the few that can stand for many."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lsm.clvm import linear
from lsm.clvm.start import Sketch
from lsm.training.batches import take_rows
from lsm.training.noise import seeded_generator

SCATTER_ROWS = 2048
SKETCH_VALUES = 10_000_000


class Rows(NamedTuple):
    """Target rows, then background rows. A training batch has the two in the proportion of the whole."""

    values: Tensor  # (rows, features), standardised; NaN marks a gap
    level: Tensor  # 1, but for the rows of `linear.summarise`
    targets: int  # A number, as a mask would make the host wait for a GPU.

    def take(self, rows: Tensor) -> "Rows":
        """Return some rows, of which the target's must come first."""
        return take_rows(self, rows)._replace(targets=int((rows < self.targets).sum()))

    def by_set(self) -> Iterator[tuple[bool, slice]]:
        yield True, slice(self.targets)
        yield False, slice(self.targets, None)


class RowPool(NamedTuple):
    """All the rows that EM passes over."""

    rows: Rows
    held_out: Tensor

    def members(self, is_target: bool, held_out: bool | None = None) -> Tensor:
        numbers = torch.arange(len(self.held_out))[dict(self.rows.by_set())[is_target]]
        return numbers if held_out is None else numbers[self.held_out[numbers] == held_out]

    def summarised(self, set_means: Tensor) -> "RowPool":
        """Return a few rows a feature that Gaussian EM cannot tell from these, which must have no gaps."""
        values, parts, targets = self.rows.values.cpu().numpy(), [], 0
        for is_target, held_out in itertools.product((True, False), (False, True)):
            members = self.members(is_target, held_out).numpy()
            if not len(members):
                continue
            centre = set_means[:, 0 if is_target else 1].float().numpy()
            scatter, total = np.zeros((len(centre), len(centre))), np.zeros(len(centre))
            for chunk in np.array_split(members, math.ceil(len(members) / SCATTER_ROWS)):
                # NumPy computes only half of a symmetric product. Short sums keep the digits of float32.
                centred = values[chunk]
                centred -= centre
                scatter += centred.T @ centred
                total += np.ones(len(chunk), np.float32) @ centred
            offset = total / len(members)
            scatter -= np.outer(total, offset)
            rows, level = linear.summarise(torch.from_numpy(scatter), torch.from_numpy(centre + offset), len(members))
            parts.append((rows, level, torch.full(level.shape, held_out)))
            targets += len(rows) * is_target
        rows, level, flags = map(torch.cat, zip(*parts, strict=True))
        return RowPool(Rows(rows, level, targets), flags)

    def sketch(self, is_target: bool, set_means: Tensor, seed: int, robust: bool) -> Sketch:
        """Return a set's centred training rows, or a sample of them, with gaps at the mean: good for a start."""
        members = self.members(is_target, held_out=False)
        if (self.rows.level == 1).all():
            most = max(1000, SKETCH_VALUES // len(set_means))
            members = members[torch.randperm(len(members), generator=seeded_generator(seed))[:most]]
        values, level = (part.cpu().double() for part in self.rows.take(members)[:2])
        values = torch.addr(values, level, set_means[:, 0 if is_target else 1], alpha=-1)
        if robust:
            values = values - values.nanmedian(0).values
            lengths = values.square().nanmean(1, keepdim=True).sqrt()
            values = values * (2 * lengths.nanmedian() / lengths).clamp(max=1).square()
        return Sketch(values.nan_to_num_(), float(level.square().sum()))
