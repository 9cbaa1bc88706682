"""Random numbers that depend on seed, epoch and row alone.

A generator's stream depends on what was drawn before, and so on the batch size, the number of
processes and the device. A hash of a counter does not, and leaves no state to checkpoint.
"""

import math
import zlib

import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # So that k + 1/2 is exact in float32, and a draw is never 0 or 1.


def derive_seed(*parts: int | str) -> int:
    return zlib.crc32(repr(parts).encode())


def seeded_generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


class RowNoise:
    """Draws shaped (rows, *shape). Each `purpose` is an independent stream."""

    def __init__(self, seed: int, epoch: int, rows: Tensor, dtype: torch.dtype = torch.float32) -> None:
        self.seed, self.epoch, self.rows, self.dtype = seed, epoch, rows, dtype

    def __getitem__(self, span: slice) -> "RowNoise":
        return RowNoise(self.seed, self.epoch, self.rows[span], self.dtype)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        row_keys = _mix(self.rows * _INCREMENT + (derive_seed(self.seed, self.epoch, purpose) << 30))
        counters = torch.arange(1, math.prod(shape) + 1, device=self.rows.device) * _INCREMENT
        top_bits = _shift_right(_mix(row_keys[:, None] + counters), 64 - _BITS)
        return ((top_bits.to(self.dtype) + 0.5) / 2**_BITS).view(len(self.rows), *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        return math.sqrt(2) * torch.erfinv(2 * self.uniform(purpose, *shape) - 1)

    def gumbel(self, purpose: str, *shape: int) -> Tensor:
        return -(-self.uniform(purpose, *shape).log()).log()


def _mix(state: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        state = (state ^ _shift_right(state, shift)) * multiplier
    return state


def _shift_right(state: Tensor, bits: int) -> Tensor:
    # torch shifts signed integers arithmetically, which would copy the sign bit in.
    return (state >> bits) & ((1 << (64 - bits)) - 1)
