import numpy as np
import torch
from scipy import stats

from lsm.training.noise import RowNoise


def test_a_rows_noise_does_not_depend_on_its_batch():
    together = RowNoise(1, 2, torch.arange(10)).normal("z", 3, 2)

    assert torch.equal(RowNoise(1, 2, torch.tensor([7, 3])).normal("z", 3, 2), together[[7, 3]])


def test_draws_have_their_distributions():
    noise = RowNoise(0, 0, torch.arange(400))

    for draws, name in ((noise.uniform, "uniform"), (noise.normal, "norm"), (noise.gumbel, "gumbel_r")):
        assert stats.kstest(draws(name, 100).flatten(), name).pvalue > 0.001


def test_seeds_epochs_purposes_rows_and_columns_are_uncorrelated():
    rows = torch.arange(20_000)
    keys = [(0, 0, rows, "a"), (1, 0, rows, "a"), (0, 1, rows, "a"), (0, 0, rows, "b"), (0, 0, rows + 1, "a")]
    draws = torch.cat([RowNoise(*key[:3]).normal(key[3], 3) for key in keys], dim=1)

    assert np.abs(np.corrcoef(draws.T) - np.eye(15)).max() < 0.03
