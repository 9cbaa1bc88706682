"""The three systems of Kipf et al. (2018), simulated a batch at a time."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

System = Literal["springs", "charged", "kuramoto"]

WALL = 5.0
MAX_FORCE = 100.0
FRAME_TIME = 0.1
PARTICLE_STEPS = 100
OSCILLATOR_STEPS = 10
# Pairs times simulations in one chunk: large enough to hide each call's cost, yet within the cache.
CHUNK_PAIRS = 60_000


class Simulations(NamedTuple):
    states: Tensor  # (sequences, frames, objects, features)
    edges: Tensor  # (sequences, sender, receiver)


def feature_names(system: System) -> list[str]:
    return ["phase_rate", "sin_phase", "frequency"] if system == "kuramoto" else ["x", "y", "vx", "vy"]


def simulate(system: System, sequences: int, objects: int, frames: int, seed: int) -> Simulations:
    """Draw graphs and starting states from `seed`, and integrate them.

    Edge type 1 is a spring, a coupling, or a pair of like charges.
    """
    generator = torch.Generator().manual_seed(seed)
    coins = torch.randint(2, (sequences, objects, objects), generator=generator)
    if system == "charged":
        coins = (coins[:, 0, :, None] == coins[:, 0, None, :]).long()
    edges = coins.triu(1) + coins.triu(1).mT

    if system == "kuramoto":
        phase, frequency = torch.rand(2, sequences, objects, generator=generator)
        first, second = 2 * math.pi * phase, 1 + 9 * frequency
    else:
        position, heading = torch.randn(2, sequences, objects, 2, generator=generator)
        first = position * (0.5 if system == "springs" else 1.0)
        second = 0.5 * heading / heading.norm(dim=-1, keepdim=True)

    integrate = {"springs": springs, "charged": charged, "kuramoto": kuramoto}[system]
    chunk = max(1, CHUNK_PAIRS // math.comb(objects, 2))
    parts = zip(first.split(chunk), second.split(chunk), edges.split(chunk), strict=True)
    return Simulations(torch.cat([integrate(*part, frames) for part in parts]), edges)


def springs(position: Tensor, velocity: Tensor, edges: Tensor, frames: int) -> Tensor:
    """Integrate a force of -0.1 (x_i - x_j) between joined particles."""
    stiffness = -0.1 * _by_pair(edges).to(position)[:, None]
    return particles(position, velocity, lambda offset: offset.mul_(stiffness), frames)


def charged(position: Tensor, velocity: Tensor, edges: Tensor, frames: int) -> Tensor:
    """Integrate a force of q_i q_j (x_i - x_j) / r^3."""
    charge_product = 2 * _by_pair(edges).to(position) - 1

    def coulomb(offset: Tensor) -> Tensor:
        squared = offset[:, 0].square().addcmul_(offset[:, 1], offset[:, 1]).clamp_(min=1e-12)
        return offset.mul_((charge_product / squared.sqrt().mul_(squared))[:, None])

    return particles(position, velocity, coulomb, frames)


def particles(position: Tensor, velocity: Tensor, pair_force: Callable[[Tensor], Tensor], frames: int) -> Tensor:
    """Run leapfrog between elastic walls, keeping position and velocity once a frame.

    position, velocity: (sequences, objects, 2). `pair_force` maps x_i - x_j, shaped
    (pairs, 2, sequences), to the force on i. Result: (sequences, frames, objects, 4).
    """
    step = FRAME_TIME / PARTICLE_STEPS
    incidence = _incidence(position.shape[1]).to(position)
    # With sequences last, every operation runs along contiguous memory.
    position, velocity = (part.permute(1, 2, 0).contiguous().clone() for part in (position, velocity))

    def force() -> Tensor:
        offset = (incidence @ position.flatten(1)).unflatten(1, (2, -1))
        total = incidence.T @ pair_force(offset).flatten(1)
        return total.clamp_(-MAX_FORCE, MAX_FORCE).view_as(position)

    kept = [torch.cat([position, velocity], dim=1)]
    velocity.add_(force(), alpha=step / 2)
    for _ in range(frames - 1):
        for _ in range(PARTICLE_STEPS):
            position.add_(velocity, alpha=step)
            overshoot = position - position.clamp(-WALL, WALL)
            position.sub_(overshoot, alpha=2)
            velocity.addcmul_(velocity, overshoot.sign_().abs_(), value=-2)
            acceleration = force()
            velocity.add_(acceleration, alpha=step)
        kept.append(torch.cat([position, velocity - acceleration * (step / 2)], dim=1))
    return torch.stack(kept).permute(3, 0, 1, 2).contiguous()


def kuramoto(phase: Tensor, frequency: Tensor, edges: Tensor, frames: int) -> Tensor:
    """Integrate dphi_i/dt = omega_i + sum_j k_ij sin(phi_j - phi_i) by fourth-order Runge-Kutta.

    phase, frequency: (sequences, objects). Result: (sequences, frames, objects, 3), holding
    dphi/dt, sin(phi) and omega.
    """
    step = FRAME_TIME / OSCILLATOR_STEPS
    incidence = _incidence(phase.shape[1]).to(phase)
    coupling = _by_pair(edges).to(phase)
    phase, frequency = phase.T.contiguous(), frequency.T.contiguous()

    def rate(at: Tensor) -> Tensor:
        return frequency - incidence.T @ (incidence @ at).sin_().mul_(coupling)

    kept = []
    for _ in range(frames):
        kept.append(torch.stack([rate(phase), phase.sin(), frequency], dim=1))
        for _ in range(OSCILLATOR_STEPS):
            first = rate(phase)
            second = rate(phase + step / 2 * first)
            third = rate(phase + step / 2 * second)
            fourth = rate(phase + step * third)
            # Wrapping keeps float32's digits for the part of the phase that matters.
            phase = (phase + step / 6 * (first + 2 * (second + third) + fourth)) % (2 * math.pi)
    return torch.stack(kept).permute(3, 0, 1, 2).contiguous()


def _incidence(objects: int) -> Tensor:
    """Return the (pairs, objects) matrix that maps x to x_i - x_j for each i < j."""
    first, second = torch.triu_indices(objects, objects, 1)
    return torch.eye(objects)[first] - torch.eye(objects)[second]


def _by_pair(edges: Tensor) -> Tensor:
    first, second = torch.triu_indices(edges.shape[1], edges.shape[2], 1)
    return edges[:, first, second].T.contiguous()
