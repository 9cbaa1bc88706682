import collections
import itertools

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lsm.clvm import texture


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 2)])
def test_pooling_is_the_mean_over_pairs_with_one_offset(shape):
    places = [(*place, 0)[:3] for place in np.ndindex(shape)]
    covariance = torch.randn(len(places), len(places), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    members = collections.defaultdict(list)
    for (i, (y, x, channel)), (j, (v, u, other)) in itertools.product(enumerate(places), repeat=2):
        members[y - v, x - u, channel, other].append((i, j))
    expected = torch.empty_like(covariance)
    for pairs in members.values():
        rows, columns = zip(*pairs, strict=True)
        expected[rows, columns] = covariance[rows, columns].mean()

    torch.testing.assert_close(texture.pool_by_offset(covariance, shape), expected)


def estimate(images):
    sketch, factors = texture.background_model(torch.from_numpy(images), (6, 6), 1e-3)
    return (sketch.rows.T @ sketch.rows / sketch.size).numpy(), factors


def test_a_texture_is_pooled_and_its_error_falls():
    noise = np.random.default_rng(0).normal(size=(60_000, 7, 7))
    images = sliding_window_view(noise, (2, 2), axis=(1, 2)).sum((3, 4)).reshape(-1, 36)
    truth, few = np.cov(images.T), images[:100]

    assert np.linalg.norm(estimate(few)[0] - truth) < 0.6 * np.linalg.norm(np.cov(few.T) - truth)


def test_images_with_a_fixed_layout_are_not_pooled():
    random = np.random.default_rng(0)
    images = random.normal(size=(300, 3)) @ random.normal(size=(3, 36)) + 0.1 * random.normal(size=(300, 36))

    covariance, factors = estimate(images)

    np.testing.assert_allclose(covariance, images.T @ images / 300, atol=1e-9)
    assert factors == 3
