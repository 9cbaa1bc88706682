import pytest
import torch
from torch.distributions import MultivariateNormal

from lsm.gppvae import prior
from lsm.gppvae.objects import ObjectSums, fit_factors, fit_weights

SHAPES = [(9, 1, 3), (9, 4, 1), (7, 3, 12)]


def random_point(samples, dims, rank, seed=0):
    torch.manual_seed(seed)
    point = torch.randn(samples, dims), torch.randn(samples, rank), torch.tensor(0.3)
    return [part.double().requires_grad_() for part in point]


def dense(latents, factor, noise):
    covariance = factor @ factor.T + noise * torch.eye(len(factor)).double()
    return -MultivariateNormal(latents.new_zeros(len(factor)), covariance).log_prob(latents.T).sum()


def bound_at(weights, latents, factor, noise):
    return prior.bound(latents, *prior.predict(weights, factor), noise).sum() + weights.kl()


def weights_at(latents, factor, noise):
    with torch.no_grad():
        return prior.posterior_weights(factor.T @ factor, factor.T @ latents, noise)


@pytest.mark.parametrize("shape", SHAPES)
def test_taylor_coefficients_are_the_dense_value_and_gradients(shape):
    point = random_point(*shape)
    expected = dense(*point)

    taylor = prior.taylor_coefficients(*point)

    torch.testing.assert_close(tuple(taylor), (expected, *torch.autograd.grad(expected, point)), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("shape", SHAPES)
def test_linearised_batches_add_up_to_the_dense_prior(shape):
    latents, factor, noise = point = random_point(*shape)
    with torch.no_grad():
        taylor = prior.taylor_coefficients(*point)
    batches = torch.randperm(len(latents)).tensor_split([2, 2, 5])

    total = sum(prior.linearised(taylor, rows, latents[rows], factor[rows], noise) for rows in batches)

    torch.testing.assert_close(total, dense(*point))
    torch.testing.assert_close(torch.autograd.grad(total, point), torch.autograd.grad(dense(*point), point))


@pytest.mark.parametrize("shape", SHAPES)
def test_bound_touches_the_dense_prior_where_it_was_made(shape):
    point = random_point(*shape)

    value = bound_at(weights_at(*point), *point)

    torch.testing.assert_close(value, dense(*point), rtol=1e-11, atol=1e-11)
    gradients = (torch.autograd.grad(total, point) for total in (value, dense(*point)))
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("seed", range(1, 9))
def test_bound_lies_above_the_dense_prior_elsewhere(seed):
    here = random_point(9, 2, 3)
    there = [part * (1 + 0.3**seed * torch.randn_like(part)) for part in here]

    assert bound_at(weights_at(*here), *there) > dense(*there)


def test_prediction_is_the_dense_conditional():
    latents, factor, noise = (part.detach() for part in random_point(9, 2, 4))
    query = torch.randn(3, 4, dtype=torch.float64)
    gain = query @ factor.T @ torch.linalg.inv(factor @ factor.T + noise * torch.eye(9).double())

    mean, variance = prior.predict(weights_at(latents, factor, noise), query)

    torch.testing.assert_close(mean, gain @ latents)
    torch.testing.assert_close(variance, (query @ query.T - gain @ factor @ query.T).diagonal())


@pytest.fixture
def by_object():
    torch.manual_seed(0)
    objects, factors, views, latents = (
        torch.arange(30) % 5,
        *(torch.randn(shape).double() for shape in ((5, 2), (30, 3), (30, 4))),
    )
    sums = ObjectSums.zeros(5, 3, 4, latents)
    sums.add(objects, views, latents)
    return sums, objects, factors, views, latents, torch.tensor(0.2).double()


def test_sums_by_object_give_the_weights_of_the_full_factor(by_object):
    sums, objects, factors, views, latents, noise = by_object
    full = torch.stack([torch.kron(factors[index], view) for index, view in zip(objects, views, strict=True)])

    torch.testing.assert_close(tuple(fit_weights(sums, factors, noise)), tuple(weights_at(latents, full, noise)))


def test_solved_factors_are_a_stationary_point_of_the_bound_with_their_prior(by_object):
    sums, objects, known, views, latents, noise = by_object
    weights = fit_weights(sums, known, noise)
    spread = known.T.cov(correction=0) + 0.01 * known.square().mean() * torch.eye(2)

    solved = fit_factors(sums, weights, noise, known).requires_grad_()

    total = bound_at(weights, latents, prior.kronecker_rows(solved[objects], views), noise)
    total = total - MultivariateNormal(known.mean(0), spread).log_prob(solved).sum()
    assert torch.autograd.grad(total, solved)[0].abs().max() < 1e-6
