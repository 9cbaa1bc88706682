import itertools

import pytest
import torch
from torch.nn.functional import one_hot

from lsm.nri.metrics import EdgeAgreement


def scores(*batches, types=2):
    metric = EdgeAgreement(types, 4)
    for probability, truth in batches:
        metric.update(probability, truth, torch.ones_like(truth, dtype=torch.bool))
    return {name: value.item() for name, value in metric.compute().items()}


@pytest.mark.parametrize("naming", [*itertools.permutations(range(2)), *itertools.permutations(range(3))])
def test_perfect_edges_score_one_under_any_naming(naming):
    truth = torch.arange(30) % len(naming)

    assert scores((one_hot(torch.tensor(naming)[truth]).float(), truth), types=len(naming))["edge_accuracy"] == 1


def test_types_are_matched_once_and_not_for_each_batch():
    truth = torch.arange(10) % 2

    assert scores((one_hot(truth).float(), truth), (one_hot(1 - truth).float(), truth))["edge_accuracy"] == 0.5


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    truth = torch.tensor([0] * 6 + [1] * 4)

    assert scores((torch.tensor([[0.85, 0.15]] * 10), truth))["edge_calibration_error"] == pytest.approx(0.25)
