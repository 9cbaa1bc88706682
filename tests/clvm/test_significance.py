import numpy as np
import pytest
import torch

from lsm.clvm.significance import contrast_p_value

IS_TARGET = np.arange(120) < 60


def rejections(make, groups=None, trials=30):
    groups = np.arange(120) if groups is None else groups
    samples = (torch.tensor(make(np.random.default_rng(seed))) for seed in range(trials))
    return sum(contrast_p_value(values, IS_TARGET, groups, seed) < 0.05 for seed, values in enumerate(samples))


def shifted(random):
    return random.standard_t(3, (120, 6)) + 5 * IS_TARGET[:, None]


def gappy_background(random):
    return np.where((random.random((120, 6)) < 0.4) & ~IS_TARGET[:, None], np.nan, random.normal(size=(120, 6)))


@pytest.mark.parametrize("make", [shifted, gappy_background])
def test_a_shift_heavy_tails_or_uneven_gaps_are_no_contrast(make):
    assert rejections(make) <= 4


def test_repeated_measurements_need_their_groups():
    def by_subject(random):
        return np.repeat(random.normal(size=(12, 6)), 10, axis=0) + 0.3 * random.normal(size=(120, 6))

    assert rejections(by_subject) > 20
    assert rejections(by_subject, groups=np.arange(120) // 10) <= 4


@pytest.mark.parametrize("groups", [None, np.arange(120) % 12])
def test_a_planted_factor_is_found_also_when_subjects_are_in_both_sets(groups):
    def planted(random):
        return random.normal(size=(120, 6)) + random.normal(size=(120, 1)) * IS_TARGET[:, None]

    assert rejections(planted, groups, trials=10) >= 9
