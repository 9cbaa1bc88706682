import numpy as np
import pytest

from lsm.clvm import scales, sources


@pytest.mark.parametrize("seed", range(5))
def test_scales_from_pieces_are_those_of_the_whole(seed, monkeypatch):
    monkeypatch.setattr(scales, "CHUNK_VALUES", 1)
    random = np.random.default_rng(seed)
    sets = [random.normal(size=(rows, 3)) * [1, 1e-3, 1e3] + [1e7, 0, shift] for rows, shift in ((90, 0), (61, 500))]
    for values in sets:
        values[random.random(values.shape) < 0.1 * seed] = np.nan
    training = [random.random(len(values)) < 0.8 for values in sets]
    used = [values[chosen] for values, chosen in zip(sets, training, strict=True)]
    mean = np.nanmean(np.concatenate(used), axis=0)
    spread = np.nanstd(np.concatenate([values - np.nanmean(values, axis=0) for values in used]), axis=0)
    rows = [sources.from_array(values, "") for values in sets]

    found = scales.fit_scales(rows, training, by_feature=True)
    standardised, gaps = scales.standardise(rows, mean, spread)

    np.testing.assert_allclose(found["mean"], mean, rtol=1e-12)
    np.testing.assert_allclose(found["spread"], spread, rtol=1e-8)
    np.testing.assert_allclose(standardised, (np.concatenate(sets) - mean) / spread, rtol=1e-6)
    assert gaps == np.isnan(np.concatenate(sets)).sum()
