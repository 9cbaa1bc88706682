import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from lsm.nri.dynamics import negative_log_likelihood
from lsm.nri.graph import Graph
from lsm.nri.posterior import infer_edges, weigh


def problem(graph, types, seed, strength=0.4, frames=3, symmetric=False):
    """Return one sequence of messages, with a target drawn from the model, and the true types."""
    torch.manual_seed(seed)
    messages = strength * torch.randn(len(graph), 1, frames, types, 2, dtype=torch.float64)
    truth = torch.randint(types, (len(graph),))
    truth = truth.minimum(truth[graph.reverse]) if symmetric else truth
    log_scale = 0.3 * torch.randn(graph.objects, 1, frames, 2, dtype=torch.float64)
    target = graph.gather(messages[torch.arange(len(graph)), :, :, truth]) + log_scale.exp() * torch.randn_like(
        log_scale
    )
    known = torch.rand(graph.objects, 1, frames) > 0.2
    return (target, messages, log_scale, known), truth


def brute_force(graph, parts, log_prior, symmetric):
    """Return every whole graph, and its posterior probability."""
    target, messages, log_scale, known = (part[:, 0].numpy() for part in parts)
    pairs = list(zip(graph.sender.tolist(), graph.receiver.tolist(), strict=True))
    free = sorted({tuple(sorted(pair)) if symmetric else pair for pair in pairs})
    graphs, scores = [], []
    for choice in itertools.product(range(len(log_prior)), repeat=len(free)):
        types = [choice[free.index(tuple(sorted(pair)) if symmetric else pair)] for pair in pairs]
        error = target.copy()
        for edge, ((_, receiver), kind) in enumerate(zip(pairs, types, strict=True)):
            error[receiver] -= messages[edge, :, kind]
        graphs.append(types)
        density = stats.multivariate_t(np.zeros(2), df=3).logpdf((error / np.exp(log_scale))[known])
        scores.append(np.sum(density) + log_prior[list(choice)].sum().item())
    return torch.tensor(graphs), torch.tensor(scores, dtype=torch.float64).softmax(0)


def marginals(graphs, probability, types):
    return torch.einsum("g,gek->ek", probability, torch.nn.functional.one_hot(graphs, types).double())


def infer(graph, parts, log_prior, symmetric=False, sweeps=1, uniform=None):
    return infer_edges(weigh(*parts, graph), log_prior.expand(len(graph), -1), graph, symmetric, sweeps, uniform)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.8, 0.2], [0.5, 0.3, 0.2]])
@pytest.mark.parametrize("candidates", [None, [[0, 1], [2, 1], [1, 0], [0, 2]]])
def test_directed_posterior_is_exact(shares, candidates):
    graph, log_prior = Graph(3, candidates and torch.tensor(candidates)), torch.tensor(shares).double().log()
    parts, _ = problem(graph, len(shares), seed=0)
    graphs, probability = brute_force(graph, parts, log_prior, symmetric=False)

    posterior = infer(graph, parts, log_prior)

    torch.testing.assert_close(posterior.log_probability[:, 0].exp(), marginals(graphs, probability, len(shares)))
    assert torch.equal(posterior.choice[:, 0].argmax(-1), graphs[probability.argmax()])


@pytest.mark.parametrize(
    ("links", "tolerance"), [([(0, 1), (1, 2), (1, 3)], 1e-6), (list(itertools.combinations(range(4), 2)), 0.02)]
)
def test_symmetric_posterior_is_exact_on_a_tree_and_close_with_loops(links, tolerance):
    graph, log_prior = (
        Graph(4, torch.tensor([*links, *(link[::-1] for link in links)])),
        torch.tensor([0.6, 0.4]).double().log(),
    )
    parts, _ = problem(graph, 2, seed=1, symmetric=True)

    posterior = infer(graph, parts, log_prior, symmetric=True, sweeps=40)

    expected = marginals(*brute_force(graph, parts, log_prior, symmetric=True), 2)
    torch.testing.assert_close(posterior.log_probability[:, 0].exp(), expected, atol=tolerance, rtol=0)


def test_draws_follow_the_joint_posterior():
    graph, log_prior, draws = Graph(3), torch.tensor([0.5, 0.5]).double().log(), 20_000
    parts, _ = problem(graph, 2, seed=2, strength=0.8)
    graphs, probability = brute_force(graph, parts, log_prior, symmetric=False)
    repeated = [part.expand(-1, draws, *part.shape[2:]) for part in parts]

    drawn = infer(graph, repeated, log_prior, uniform=torch.rand(len(graph), draws)).choice.argmax(-1).T

    frequency = (drawn[None] == graphs[:, None]).all(-1).double().mean(1)
    torch.testing.assert_close(frequency, probability, atol=0.012, rtol=0)


@pytest.mark.parametrize("types", [2, 3])
@pytest.mark.parametrize("symmetric", [False, True])
def test_propagation_recovers_a_graph_with_too_many_combinations_to_list(types, symmetric):
    graph = Graph(17)
    parts, truth = problem(graph, types, seed=3, strength=3.0, frames=30, symmetric=symmetric)

    posterior = infer(graph, parts, torch.zeros(types).double().log_softmax(0), symmetric, sweeps=4)

    assert torch.equal(posterior.log_probability[:, 0].argmax(-1), truth)


@pytest.mark.parametrize("shares", [[0.7, 0.3], [0.5, 0.3, 0.2]])
def test_propagation_is_close_to_brute_force(shares, monkeypatch):
    monkeypatch.setattr("lsm.nri.posterior.MOST_COMBINATIONS", 1)
    graph = Graph(6, torch.tensor([[sender, 0] for sender in range(1, 6)] + [[0, 1]]))
    log_prior, (parts, _) = torch.tensor(shares).double().log(), problem(graph, len(shares), seed=4, frames=12)

    found = infer(graph, parts, log_prior, sweeps=5).log_probability[:, 0].exp()

    expected = marginals(*brute_force(graph, parts, log_prior, symmetric=False), len(shares))
    assert (found - expected).abs().mean() < 0.25 * (log_prior.exp() - expected).abs().mean()


def test_likelihood_is_scipys_multivariate_t():
    error, log_scale = torch.tensor([0.3, -2.0, 1.0]), torch.tensor([0.1, -1.0, 0.5])

    expected = stats.multivariate_t(np.zeros(3), np.diag((2 * log_scale).exp()), df=3).logpdf(error)

    assert -negative_log_likelihood(error, log_scale).item() == pytest.approx(expected, rel=1e-5)
