"""Running the default decoder forward."""

from collections.abc import Callable

import torch
from torch import Tensor

from lsm.nri.dynamics import DEGREES_OF_FREEDOM, Dynamics, chosen_messages, recent_frames
from lsm.nri.graph import Graph
from lsm.training.noise import RowNoise

# Errors above this share of a feature's spread count by their size and not its square, so that a few
# chaotic encounters do not steer every step.
QUADRATIC_BELOW = 0.03

# Takes the history and the step's number, and returns noise to add to the step.
Disturbance = Callable[[Tensor, int], Tensor]


def roll_out(
    dynamics: Dynamics,
    states: Tensor,
    starts: Tensor,
    edges: Tensor | None,
    graph: Graph,
    horizon: int,
    bridge: int = 0,
    disturb: Disturbance | None = None,
) -> Tensor:
    """Return the frames after each of `starts`, shaped (sequences, starts, horizon, objects, features).

    states: (sequences, frames, objects, features); starts: the last frame seen, (sequences, starts);
    edges: type weights, (edges, sequences, starts or 1, types). An object that is absent at the start
    gets NaN, unless it was seen within `bridge` frames: then the model carries it over the gap.
    """
    recent, path = recent_frames(states, starts - bridge)[0], []
    for step in range(-bridge, horizon):
        prediction = dynamics(recent, graph)
        extra = 0.0 if edges is None else chosen_messages(prediction, edges, graph)
        if disturb is not None:
            extra = extra + disturb(recent, step)
        state = dynamics.advance(prediction, recent[..., -1, :], extra)
        if step < 0:
            seen = recent_frames(states, starts + step)[1]
            state = seen.where(seen.isfinite().all(-1, keepdim=True), state)
        path.append(state)
        recent = torch.cat([recent[..., 1:, :], state[..., None, :]], dim=-2)
    return torch.stack(path[bridge:]).permute(2, 3, 0, 1, 4)


def path_loss(paths: Tensor, states: Tensor, starts: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of each object and frame of `roll_out`'s paths, and where both it and the truth are known."""
    frames = starts[..., None] + torch.arange(1, paths.shape[2] + 1, device=starts.device)
    error = paths - states[torch.arange(len(states), device=starts.device)[:, None, None], frames]
    known = error.isfinite().all(-1)
    scaled = error.nan_to_num() * known[..., None] / (QUADRATIC_BELOW * spread)
    squares = scaled.square().mean(-1)
    return squares / ((1 + squares).sqrt() + 1), known


def student_t(noise: RowNoise, purpose: str, *shape: int) -> Tensor:
    """Draw from the multivariate Student-t over the last axis."""
    normal = noise.normal(purpose, *shape[:-1], shape[-1] + int(DEGREES_OF_FREEDOM))
    return normal[..., : shape[-1]] * normal[..., shape[-1] :].square().mean(-1, keepdim=True).rsqrt()
