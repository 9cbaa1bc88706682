import math

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import kernels as reference

from lsm.gppvae import sides
from lsm.gppvae.kernels import Nystrom, spread_out


def factor_at(kernel, features, columns, length, inducing=None):
    side = Nystrom(kernel, spread_out(features, 99) if inducing is None else inducing, columns)
    side.log_length.data.fill_(math.log(length))
    return side, side(torch.arange(len(features)), features)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("rbf", reference.RBF(0.8)),
        ("matern", reference.Matern(0.8, nu=1.5)),
        ("linear", 1 + reference.DotProduct(0) * 0.8**-2),
    ],
)
def test_factor_is_exact_at_the_inducing_points(kernel, expected):
    features = torch.randn(7, 2, generator=torch.Generator().manual_seed(0))

    _, factor = factor_at(kernel, features, [0, 1], 0.8)

    np.testing.assert_allclose((factor.rows @ factor.rows.T).detach(), expected(features.numpy()), atol=1e-4)
    np.testing.assert_allclose(factor.diagonal.detach(), expected.diag(features.numpy()), rtol=1e-5)


def test_a_periodic_column_gives_the_periodic_kernel():
    angles = np.array([[0.0], [30], [180], [350], [360]])
    observed = sides.describe_features(angles, ["view"], [360])

    _, factor = factor_at("rbf", sides.encode_features(angles, observed), observed["columns"], 0.7)

    expected = reference.ExpSineSquared(0.7, 360)(angles)
    np.testing.assert_allclose((factor.rows @ factor.rows.T).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "matern", "linear"])
@pytest.mark.parametrize("length", [1e-3, 1e3])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_duplicates_a_constant_feature_and_extreme_lengths_stay_finite(kernel, length, bfloat16):
    features = torch.tensor([[0.0, 1], [0, 1], [1, 1], [2, 1], [2, 1]])

    with torch.autocast("cpu", enabled=bfloat16):
        side, factor = factor_at(kernel, features, [0, 1], length, inducing=features)
    factor.rows.sum().backward()

    assert side.log_length.grad.isfinite().all()
    torch.testing.assert_close(factor.rows.square().sum(1), factor.diagonal, rtol=1e-3, atol=0)
