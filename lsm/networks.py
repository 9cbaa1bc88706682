"""Encoders and decoders for images, (height, width, channels), and for vectors."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lsm.own_classes import OwnClass, instantiate

# Convolutions halve an image until its longer side is at most this.
COARSEST = 4
# Roughly what a step keeps for each value of its samples.
BYTES_A_VALUE = 400


def default_channels(shape: Sequence[int]) -> list[int]:
    """Return the widths of the convolutions: none for vectors, and for images that are tiny already."""
    if len(shape) == 1:
        return []
    levels = max(0, math.ceil(math.log2(max(shape[:2]) / COARSEST)))
    return [min(64, 16 * 2**level) for level in range(levels)]


def perceptron(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.SiLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def _coarse_shape(shape: Sequence[int], channels: Sequence[int]) -> tuple[int, ...]:
    if not channels:
        return tuple(shape)
    return (*(math.ceil(side / 2 ** len(channels)) for side in shape[:2]), channels[-1])


class Encoder(nn.Module):
    """Convolutions of stride 2, then dense layers, which `conditions` more inputs may join."""

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], outputs: int, conditions: int = 0
    ) -> None:
        super().__init__()
        coarse = _coarse_shape(shape, channels)
        widths = itertools.pairwise([shape[-1], *channels])
        self.convolutions = nn.Sequential(*(nn.Sequential(nn.Conv2d(*pair, 4, 2, 1), nn.SiLU()) for pair in widths))
        self.padding = [side * 2 ** len(channels) - size for side, size in zip(coarse[:2], shape, strict=False)]
        self.dense = perceptron(math.prod(coarse) + conditions, *hidden, outputs)

    def forward(self, samples: Tensor, *conditions: Tensor) -> Tensor:
        if len(self.convolutions):
            padded = pad(samples, (0, 0, 0, self.padding[1], 0, self.padding[0]))
            # Permuting without a copy keeps the channels last in memory, where convolutions are fastest.
            samples = self.convolutions(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.dense(torch.cat([samples.flatten(1), *conditions], dim=1) if conditions else samples.flatten(1))


class Decoder(nn.Module):
    """The mirror image of `Encoder`."""

    def __init__(self, shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], inputs: int) -> None:
        super().__init__()
        self.shape, self.coarse = tuple(shape), _coarse_shape(shape, channels)
        self.dense = perceptron(inputs, *reversed(hidden), math.prod(self.coarse))
        widths = itertools.pairwise([*reversed(channels), shape[-1]])
        self.convolutions = nn.Sequential(
            *(nn.Sequential(nn.SiLU(), nn.ConvTranspose2d(*pair, 4, 2, 1)) for pair in widths)
        )

    def forward(self, latents: Tensor) -> Tensor:
        samples = self.dense(latents).unflatten(1, self.coarse)
        if len(self.convolutions):
            samples = self.convolutions(samples.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            return samples[:, : self.shape[0], : self.shape[1]]
        return samples


def make_encoder(
    own: OwnClass | None,
    shape: Sequence[int],
    channels: Sequence[int],
    hidden: Sequence[int],
    outputs: int,
    conditions: int = 0,
) -> nn.Module:
    if own is None:
        return Encoder(shape, channels, hidden, outputs, conditions)
    more = {"conditions": conditions} if conditions else {}
    return instantiate(own, "encoder", shape=tuple(shape), outputs=outputs, **more)


def make_decoder(
    own: OwnClass | None, shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], inputs: int
) -> nn.Module:
    if own is None:
        return Decoder(shape, channels, hidden, inputs)
    return instantiate(own, "decoder", inputs=inputs, shape=tuple(shape))
