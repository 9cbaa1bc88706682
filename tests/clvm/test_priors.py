import math

import numpy as np
import pytest
import torch
from scipy import stats

from lsm.clvm import priors
from lsm.clvm.count_task import negative_binomial


def squares(seed):
    torch.manual_seed(seed)
    return (torch.randn(12, 3) * torch.logspace(-3, 1, 12)[:, None]).double().square().requires_grad_()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "prior", [priors.gaussian, priors.relevance, priors.horseshoe, lambda given: priors.group_lasso(given, 3.0)]
)
def test_the_precision_is_the_slope_of_the_log_prior_and_its_tangent_lies_below(prior, seed):
    """Together these make the ridge regression of the M-step an ascent on the true objective."""
    here, there = squares(seed), squares(seed + 10)
    penalty = prior(here)

    step = 1e-6 * here.detach() * torch.rand_like(here)
    slope = (prior(here + step).log_prior - prior(here - step).log_prior) / 2

    assert slope.item() == pytest.approx(-(penalty.precision * step).sum().item() / 2, rel=1e-4)
    assert prior(there).log_prior + 1e-9 >= penalty.log_prior - (penalty.precision * (there - here)).sum() / 2


def test_relevance_is_a_student_t_on_each_column(monkeypatch):
    monkeypatch.setattr(priors, "ARD_SHAPE", 2.0)
    monkeypatch.setattr(priors, "ARD_SCALE", 3.0)
    first, second = np.random.default_rng(0).normal(size=(2, 5, 2))
    student = stats.multivariate_t(np.zeros(5), 1.5 * np.eye(5), df=4)

    change = priors.relevance(torch.tensor(first**2)).log_prior - priors.relevance(torch.tensor(second**2)).log_prior

    assert change.item() == pytest.approx(student.logpdf(first.T).sum() - student.logpdf(second.T).sum())


def test_negative_binomial_is_scipys():
    counts, mean, dispersion = torch.tensor([0.0, 1, 7, 300]).double(), 4.0, 0.7

    found = negative_binomial(counts, *(torch.tensor(math.log(value)).double() for value in (mean, dispersion)))

    np.testing.assert_allclose(
        found, stats.nbinom(dispersion, dispersion / (dispersion + mean)).logpmf(counts), rtol=1e-5
    )
