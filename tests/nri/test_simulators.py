import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from lsm.nri import simulators
from lsm.nri.simulators import simulate

TIMES = np.arange(12) * 0.1


@pytest.mark.parametrize("system", ["springs", "charged", "kuramoto"])
def test_a_seed_repeats_and_graphs_are_symmetric_without_loops(system):
    first, again, other = (simulate(system, 40, 4, 3, seed) for seed in (1, 1, 2))

    assert torch.equal(first.states, again.states)
    assert not torch.equal(first.states, other.states)
    assert torch.equal(first.edges, first.edges.mT)
    assert not first.edges.diagonal(dim1=1, dim2=2).any()
    assert 0.4 < first.edges.sum() / (40 * 12) < 0.6


@pytest.mark.parametrize("system", ["springs", "charged"])
def test_particles_agree_with_an_adaptive_integrator(system):
    position = np.array([[0.0, 0.1], [1.5, 0.3], [-0.4, 1.6]])
    velocity = np.array([[0.5, 0], [0, -0.5], [0.3, 0.4]])
    edges = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]])

    def rate(_, state):
        x, v = state.reshape(2, 3, 2)
        force = np.zeros((3, 2))
        for i, j in zip(*np.nonzero(1 - np.eye(3)), strict=True):
            offset = x[i] - x[j]
            force[i] += (
                -0.1 * edges[i, j] * offset
                if system == "springs"
                else (2 * edges[i, j] - 1) * offset / np.linalg.norm(offset) ** 3
            )
        return np.concatenate([v, force]).ravel()

    exact = solve_ivp(
        rate, (0, TIMES[-1]), np.concatenate([position, velocity]).ravel(), t_eval=TIMES, rtol=1e-10, atol=1e-12
    )

    states = getattr(simulators, system)(
        *(torch.tensor(part)[None] for part in (position, velocity, edges)), len(TIMES)
    )

    np.testing.assert_allclose(
        states[0], np.concatenate(exact.y.T.reshape(-1, 2, 3, 2).swapaxes(0, 1), axis=-1), atol=1e-5
    )


def test_a_wall_reflects():
    position, velocity = torch.tensor([[[4.9, 0], [0, -4.8]]]), torch.tensor([[[1.0, 0], [0, -1]]])

    states = simulators.springs(position, velocity, torch.zeros(1, 2, 2), 6)

    torch.testing.assert_close(states[0, -1], torch.tensor([[4.6, 0, -1, 0], [0, -4.7, 0, 1]]), atol=1e-3, rtol=0)


def test_oscillators_agree_with_an_adaptive_integrator():
    phase, frequency, edges = (
        np.array([0.3, 2.0, 5.0]),
        np.array([1.5, 9.0, 4.0]),
        np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]]),
    )

    def rate(_, at):
        return frequency + (edges * np.sin(at[None] - at[:, None])).sum(1)

    exact = solve_ivp(rate, (0, TIMES[-1]), phase, t_eval=TIMES, rtol=1e-10, atol=1e-12).y.T

    states = simulators.kuramoto(*(torch.tensor(part)[None] for part in (phase, frequency, edges)), len(TIMES))[0]

    np.testing.assert_allclose(
        states, [np.stack([rate(0, at), np.sin(at), frequency], axis=1) for at in exact], atol=1e-5
    )
