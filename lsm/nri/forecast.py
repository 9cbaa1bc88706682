"""Running the default decoder forward."""

import torch
from torch import Tensor

from lsm.nri.dynamics import DEGREES_OF_FREEDOM, Dynamics, chosen_messages, recent_frames
from lsm.nri.graph import Graph
from lsm.training.noise import RowNoise


def roll_out(
    dynamics: Dynamics,
    past: Tensor,
    edges: Tensor | None,
    graph: Graph,
    horizon: int,
    noise: RowNoise | None = None,
) -> Tensor:
    """Return paths shaped (paths, sequences, horizon, objects, features).

    past: (sequences, frames, objects, features); edges: type weights, (edges, sequences, paths, types).
    An object that is missing from either of the last two frames gets NaN.
    """
    paths = 1 if edges is None else edges.shape[2]
    last = torch.full((len(past), paths), past.shape[1] - 1, device=past.device)
    recent, states = recent_frames(past, last)[0], []
    for step in range(horizon):
        prediction = dynamics(recent, graph)
        extra = 0.0 if edges is None else chosen_messages(prediction, edges, graph)
        if noise is not None:
            extra = extra + prediction.log_scale.exp() * _student_t(noise, step, prediction.own.shape)
        states.append(dynamics.advance(prediction, recent[..., -1, :], extra))
        recent = torch.cat([recent[..., 1:, :], states[-1][..., None, :]], dim=-2)
    return torch.stack(states).permute(3, 2, 0, 1, 4)


def _student_t(noise: RowNoise, step: int, shape: torch.Size) -> Tensor:
    objects, _, paths, moving = shape
    normal = noise.normal(f"forecast {step}", objects, paths, moving + int(DEGREES_OF_FREEDOM)).transpose(0, 1)
    return normal[..., :moving] * normal[..., moving:].square().mean(-1, keepdim=True).rsqrt()
