import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from lsm.nri import paper
from lsm.nri.data import TrajectoryData
from lsm.nri.graph import Graph
from lsm.nri.paper_task import PaperNRI
from tests.support import springs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def looped_messages(network, nodes, edges, graph):
    """nodes: (objects, inputs); edges: (edges, types). One concatenation and one network call an edge and type."""
    heard = [0] * len(nodes)
    for weights, sender, receiver in zip(edges, graph.sender, graph.receiver, strict=True):
        for weight, first, second in zip(weights[network.skipped :], network.first, network.second, strict=True):
            hidden = first.weight @ torch.cat([nodes[sender], nodes[receiver]]) + first.bias
            heard[receiver] = heard[receiver] + weight * network.activation(second(network.activation(hidden)))
    return torch.stack(heard)


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize("width", [5, 32])
def test_markov_decoder_is_the_plain_loop_with_a_true_state_every_few_steps(silent, width):
    graph, decoder = Graph(3), paper.MarkovDecoder(paper.MarkovChange(2, width, 3, silent))
    states, edges = torch.randn(3, 1, 9, 2), torch.rand(6, 1, 3)
    expected = []
    for frame in range(8):
        state = states[:, 0, frame] if frame % 3 == 0 else expected[-1]
        heard = looped_messages(decoder.change.messages, state, edges[:, 0], graph)
        expected.append(state + decoder.change.output(torch.cat([state, heard], dim=1)))

    torch.testing.assert_close(decoder(states, edges, graph, 3)[:, 0], torch.stack(expected, dim=1))


def test_recurrent_decoder_is_the_plain_loop_and_ends_on_its_own_output():
    graph, decoder = Graph(3), paper.RecurrentDecoder(2, 5, 2, False)
    states, edges = torch.randn(3, 1, 9, 2), torch.rand(6, 1, 2)
    hidden, expected = torch.zeros(3, 5), []
    for frame in range(8):
        state = states[:, 0, frame] if frame < 6 else expected[-1]
        heard = looped_messages(decoder.messages, hidden, edges[:, 0], graph) / 4
        hidden = decoder.cell(torch.cat([heard, state], dim=1), hidden)
        expected.append(state + decoder.output(hidden))

    torch.testing.assert_close(decoder(states, edges, graph, 3)[:, 0], torch.stack(expected, dim=1))


def prepared(**options):
    data, task = (
        TrajectoryData(path=springs(objects=4)),
        PaperNRI(width=8, encoder_width=8, use_bfloat16=False, **options),
    )
    task.prepare(data, seed=0)
    return task, task.scaled(data.content.states[:3])


@pytest.mark.parametrize("encoder", ["mlp", "cnn"])
def test_encoder_follows_a_renumbering_of_the_objects(encoder):
    task, scaled = prepared(encoder=encoder)
    graph, order = task.graph(4), torch.tensor([2, 0, 3, 1])

    def as_matrix(states):
        return torch.zeros(4, 4, 3, 2).index_put((graph.sender, graph.receiver), task.edge_logits(states))

    torch.testing.assert_close(as_matrix(scaled[order]), as_matrix(scaled)[order][:, order], atol=1e-5, rtol=1e-4)


def test_loss_terms_are_the_negative_elbo_with_the_sparse_prior():
    task, scaled = prepared(edge_types=3, edge_prior=[0.8, 0.1, 0.1], noise_variance=0.01)
    logits = task.edge_logits(scaled)
    edges = logits.softmax(-1)

    terms = task.losses(scaled, logits, edges)

    likelihood = Normal(task.decoder_net(scaled, edges, task.graph(4), 10), 0.1)
    torch.testing.assert_close(
        4 * terms["nll"], -likelihood.log_prob(scaled[:, :, 1:]).sum((0, 2, 3)), rtol=1e-4, atol=1e-3
    )
    torch.testing.assert_close(
        4 * terms["kl"], kl_divergence(Categorical(logits=logits), Categorical(torch.tensor([0.8, 0.1, 0.1]))).sum(0)
    )
