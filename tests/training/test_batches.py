import numpy as np
import pytest
import torch

from lsm.errors import InputError
from lsm.training import batches
from lsm.training.batches import Loader, Shuffle
from lsm.training.splits import split_groups


@pytest.mark.parametrize("seed", range(20))
def test_every_row_comes_once_and_each_batch_keeps_the_sets_proportion(seed, monkeypatch):
    first, second, batch_size, processes = np.random.default_rng(seed).integers(1, [140, 60, 40, 5])
    loader = Loader(
        lambda rows: rows, torch.arange(first + second).tensor_split([first]), batch_size, lambda: Shuffle(seed, 3, 0)
    )
    by_rank = []
    for rank in range(processes):
        monkeypatch.setattr(batches, "rank_and_size", lambda rank=rank: (rank, processes))
        by_rank.append(list(loader))

    whole = [torch.cat([batch.rows for batch in slices]) for slices in zip(*by_rank, strict=True)]

    assert sorted(torch.cat(whole).tolist()) == list(range(first + second))
    assert [len(rows) for rows in whole] == [batch.size for batch in by_rank[0]]
    assert max(map(len, whole)) <= batch_size
    assert all(abs((rows < first).sum() - first / len(whole)) < 1 for rows in whole)


def test_groups_stay_together_and_too_few_are_refused():
    groups = np.arange(100) % 10

    split = split_groups(groups, 0.1, 0.2, 0, "mice")

    assert np.bincount(split).tolist() == [70, 10, 20]
    assert all(len(set(split[groups == group])) == 1 for group in range(10))
    with pytest.raises(InputError, match="only 2 mice"):
        split_groups(groups % 2, 0.1, 0.1, 0, "mice")
