import itertools
import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from lsm.clvm import linear
from lsm.clvm.acceleration import Squarem
from lsm.clvm.linear import Parameters, Statistics

SHARED, FACTORS, FEATURES = 2, 3, 6


def problem(seed, gaps, rows=40):
    torch.manual_seed(seed)
    shapes = (FEATURES, FACTORS), (FEATURES, 2), (FEATURES,), (0, FACTORS, FACTORS)
    parameters = Parameters(*(torch.randn(shape, dtype=torch.float64) for shape in shapes))
    sets = [
        torch.randn(count, FEATURES).double() @ torch.randn(FEATURES, FEATURES).double() + 1
        for count in (rows, rows - 9)
    ]
    return parameters, [values.masked_fill(torch.rand(values.shape) < gaps, math.nan) for values in sets]


def dense_log_likelihood(parameters, sets):
    total = 0.0
    for column, (values, factors) in enumerate(zip(sets, (FACTORS, SHARED), strict=True)):
        loadings = parameters.loadings[:, :factors]
        covariance = loadings @ loadings.T + parameters.log_noise.exp().diag()
        for row in values[values.isfinite().any(1)]:
            seen = row.isfinite()
            gaussian = torch.distributions.MultivariateNormal(parameters.means[seen, column], covariance[seen][:, seen])
            total = total + gaussian.log_prob(row[seen])
    return total


def statistics(parameters, sets, levels=None, freedom=None):
    totals = Statistics.zeros(parameters, gaps=any(values.isnan().any() for values in sets))
    for values, level, is_target in zip(
        sets, levels or [torch.ones(len(v)).double() for v in sets], (True, False), strict=True
    ):
        latents = linear.infer(parameters, values, FACTORS if is_target else SHARED, is_target, freedom, level)
        linear.accumulate(totals, values, level, latents, is_target)
    return totals


def em_step(parameters, sets, per_feature=True, expand=True, freedom=None):
    totals = statistics(parameters, sets, freedom=freedom)
    stepped = linear.maximise(totals, parameters, None, per_feature, 1e-3)
    return float(totals.log_likelihood), linear.expand(stepped, totals.latent_moments, SHARED) if expand else stepped


@pytest.mark.parametrize("gaps", [0, 0.3, 0.8])
def test_likelihood_is_the_dense_gaussians(gaps):
    parameters, sets = problem(0, gaps)

    torch.testing.assert_close(statistics(parameters, sets).log_likelihood, dense_log_likelihood(parameters, sets))


def test_posterior_is_the_dense_conditional_on_the_observed_values():
    parameters, (values, _) = problem(1, 0.3)

    latents = linear.infer(parameters, values, FACTORS, True)

    for row, mean, covariance in zip(values, latents.mean, latents.covariance, strict=True):
        seen = row.isfinite()
        loadings = parameters.loadings[seen]
        gain = loadings.T @ torch.linalg.inv(loadings @ loadings.T + parameters.log_noise[seen].exp().diag())
        torch.testing.assert_close(mean, gain @ (row[seen] - parameters.means[seen, 0]))
        torch.testing.assert_close(covariance, torch.eye(FACTORS) - gain @ loadings)


@pytest.mark.parametrize(
    ("seed", "gaps", "per_feature", "freedom"), list(itertools.product(range(2), [0, 0.3], [False, True], [None, 4.0]))
)
def test_em_never_lowers_its_objective(seed, gaps, per_feature, freedom):
    parameters, sets = problem(seed, gaps)
    parameters.log_noise.zero_()
    course = []
    for _ in range(30):
        objective, parameters = em_step(parameters, sets, per_feature, freedom=freedom)
        course.append(objective)

    assert np.diff(course).min() > -1e-7
    assert course[-1] > course[0] + 10


def test_accelerated_em_climbs_to_a_stationary_point_of_the_dense_likelihood():
    parameters, sets = problem(0, 0.2)
    parameters.log_noise.zero_()
    sizes, squarem, course = [part.numel() for part in parameters], Squarem(), []
    point = torch.cat([part.flatten() for part in parameters])

    def unpack(vector):
        return Parameters(*(part.view_as(like) for part, like in zip(vector.split(sizes), parameters, strict=True)))

    for _ in range(150):
        objective, stepped = em_step(unpack(point), sets, per_feature=False)
        point = squarem.advance(point, objective, torch.cat([part.flatten() for part in stepped]))
        course.append(squarem.objective)

    point = squarem.safe(point).requires_grad_()
    gradient = unpack(torch.autograd.grad(dense_log_likelihood(unpack(point), sets), point)[0])
    assert np.diff(course).min() > -1e-8
    assert max(gradient.loadings.abs().max(), gradient.means.abs().max(), gradient.log_noise.sum().abs()) < 1e-4


def test_a_summary_gives_the_statistics_of_all_its_rows():
    parameters, sets = problem(0, 0)
    rows, levels = zip(
        *(linear.summarise(values.T.cov(correction=0) * len(values), values.mean(0), len(values)) for values in sets),
        strict=True,
    )

    torch.testing.assert_close(tuple(statistics(parameters, rows, levels)), tuple(statistics(parameters, sets)))


def test_orthogonalising_keeps_the_model_and_forgets_the_rotation():
    parameters, sets = problem(0, 0)
    turn = torch.block_diag(torch.linalg.qr(torch.randn(2, 2).double()).Q, -torch.ones(1, 1).double())

    tidy = linear.orthogonalise(parameters, SHARED)

    torch.testing.assert_close(dense_log_likelihood(tidy, sets), dense_log_likelihood(parameters, sets))
    turned = linear.orthogonalise(parameters._replace(loadings=parameters.loadings @ turn), SHARED)
    torch.testing.assert_close(turned.loadings, tidy.loadings)
    assert tidy.loadings[:, 0] @ tidy.loadings[:, 1] == pytest.approx(0, abs=1e-12)


def test_student_t_bound_is_just_below_the_integral_over_the_noise_scale():
    parameters, (values, _) = problem(2, 0, rows=12)
    shared_covariance = (parameters.loadings @ parameters.loadings.T).numpy()

    bounds = linear.infer(parameters, values, FACTORS, True, freedom=4.0).log_likelihood

    for row, bound in zip(values[:4].numpy(), bounds, strict=False):

        def density(weight, row=row):
            covariance = shared_covariance + np.diag(parameters.log_noise.exp()) / weight
            return stats.multivariate_normal(parameters.means[:, 0], covariance).pdf(row) * stats.gamma(
                2, scale=0.5
            ).pdf(weight)

        assert 0 < math.log(integrate.quad(density, 1e-4, 20, epsabs=0, points=[0.1, 1])[0]) - bound < 0.7
