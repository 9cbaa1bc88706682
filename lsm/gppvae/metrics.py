"""The baselines that need no model."""

import torch
from torch import Tensor

from lsm.gppvae.data import SampleData
from lsm.training.metrics import Means

# The means cover at most about this many values. With more, a part of the test rows is scored.
MOST_VALUES = 50_000_000


def baseline_errors(data: SampleData) -> dict[str, float]:
    """Return the test errors of the overall mean, the object's mean, and object + view - overall."""
    known, test = torch.cat([data.rows("train"), data.rows("context")]), data.rows("test")
    if not len(known) or not len(test):
        return {}
    size, chunk = data.content.samples[0].numel(), data.evaluation_batch_size()
    objects, views = data.content.object, data.content.view
    if (len(objects[test].unique()) + len(views[test].unique())) * size > MOST_VALUES:
        test = test[:: 1 + 2 * len(test) * size // MOST_VALUES]

    # One slot for each object and view that is tested, and a last one for all the others.
    slots = [_slots(index, test) for index in (objects, views)]
    totals = [torch.zeros(2, int(slot.max()) + 1, size) for slot in slots]
    centre = data.schema["mean"].flatten()

    def centred(rows: Tensor) -> Tensor:
        return (data.fetch(rows).samples.cpu().flatten(1) - centre).float()

    for rows in known.split(chunk):
        values = centred(rows)
        for slot, (sums, counts) in zip(slots, totals, strict=True):
            sums.index_add_(0, slot[rows], values.nan_to_num())
            counts.index_add_(0, slot[rows], values.isfinite().float())
    overall = (totals[0][0].sum(0) / totals[0][1].sum(0)).nan_to_num()
    means = Means(["mse_overall_mean", "mse_object_mean", "mse_additive"])
    for rows in test.split(chunk):
        values = centred(rows) - overall
        of_object, of_view = (
            (sums[slot[rows]] / counts[slot[rows]] - overall).nan_to_num()
            for slot, (sums, counts) in zip(slots, totals, strict=True)
        )
        for name, predicted in zip(means.names, (0, of_object, of_object + of_view), strict=True):
            means.update(name, (values - predicted).square(), values.isfinite())
    return {name: float(value) for name, value in means.compute().items()}


def _slots(index: Tensor, test: Tensor) -> Tensor:
    tested = index[test].unique()
    return torch.searchsorted(tested, index).where(torch.isin(index, tested), len(tested))
