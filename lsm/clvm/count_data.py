"""The DataModule for counts. They stay sparse, and only a batch is ever dense."""

import dataclasses

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lsm.clvm.data import ContrastData
from lsm.clvm.rows import Rows
from lsm.clvm.sources import RowSet
from lsm.errors import InputError
from lsm.options import Count, Fraction
from lsm.training.data import Schema

# Rows are compared at this total.
USUAL_TOTAL = 1000
# Features are compared with others of about their mean, in this many bins.
MEAN_BINS = 20


def log_normalise(counts: Tensor) -> Tensor:
    return (counts * (USUAL_TOTAL / counts.sum(1, keepdim=True).clamp(min=1))).log1p()


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class CountData(ContrastData):
    """A target and a background of counts."""

    val_fraction: Fraction = 0.1
    """Share held out to choose the best checkpoint."""
    top_features: Count = 2000
    """Fit only this many features: the most variable for their mean, in the training rows."""

    def store(self, fitted: Schema | None) -> None:
        if self.standardise:
            raise InputError("--data.standardise does not apply to counts. Leave it out.")
        self.counts = sparse.vstack([_checked(rows) for rows in self.sets], format="csr")
        kept = fitted["kept"].numpy() if fitted else self._most_variable(self.counts[self.rows("train").numpy()])
        self.counts = self.counts[:, kept]
        names = self.sets[0].features
        self.schema = fitted or {
            "input_shape": list(self.sets[0].shape),
            "input_features": names,
            "kept": torch.from_numpy(kept),
            "shape": [len(kept)],
            "features": [names[index] if names else str(index) for index in kept],
            "mean": torch.zeros(len(kept), dtype=torch.float64),
            "spread": torch.ones(len(kept), dtype=torch.float64),
        }
        for rows, part in zip(self.sets, (self.is_target, ~self.is_target), strict=False):
            rows.values, rows.shape = self.counts[np.flatnonzero(part)], (len(kept),)
        self.content, self.gap_share = self.rows_with(torch.empty(len(self.split), 0)), 0.0
        self.megabytes = 2 * self.counts.data.nbytes / 1e6
        if not fitted:
            self.schema |= self._averages()
        if len(kept) < self.schema["input_shape"][0]:
            self.notes.append(f"These are the most variable of {self.schema['input_shape'][0]:,} features.")

    def _most_variable(self, counts: sparse.csr_array) -> np.ndarray:
        shares = sparse.diags_array(1 / np.maximum(counts.sum(axis=1), 1)) @ counts
        mean = shares.mean(axis=0)
        seen = np.flatnonzero(mean)
        if len(seen) < 2:
            raise InputError(f"{self.sets[0].name} has fewer than two features with any counts.")
        dispersion = np.log(np.maximum(shares.power(2).mean(axis=0)[seen] / mean[seen] - mean[seen], 1e-12))
        excess = np.empty(len(seen))
        for members in np.array_split(np.argsort(mean[seen], kind="stable"), min(MEAN_BINS, len(seen))):
            excess[members] = (dispersion[members] - np.median(dispersion[members])) / (
                dispersion[members].std() + 1e-9
            )
        return np.sort(seen[np.argsort(-excess, kind="stable")[: self.top_features]])

    def _averages(self) -> Schema:
        """Return each set's shares and mean input, and the dispersions of a target with no factors at all."""
        features = len(self.schema["kept"])
        totals, log_means, squares = torch.zeros(3, 2, features, dtype=torch.float64)
        cross, total_squares = torch.zeros(features, dtype=torch.float64), 0.0
        for column, members in enumerate(self.training_strata()):
            for rows in members.split(self.evaluation_batch_size()):
                counts = self.fetch(rows).values.double()
                totals[column] += counts.sum(0)
                log_means[column] += log_normalise(counts).sum(0) / len(members)
                squares[column] += counts.square().sum(0)
                if not column:
                    cross += counts.sum(1) @ counts
                    total_squares += float(counts.sum(1).square().sum())
        shares = (totals + 0.5) / (totals + 0.5).sum(1, keepdim=True)
        mean_squares = shares[0].square() * total_squares
        excess = squares[0] - 2 * shares[0] * cross + mean_squares - totals[0]
        dispersion = (mean_squares / excess.clamp(min=1e-12)).clamp(1e-2, 1e3)
        return {"log_shares": shares.log(), "log_means": log_means, "log_dispersion": dispersion.log()}

    def fetch(self, rows: Tensor) -> Rows:
        return super().fetch(rows)._replace(values=torch.from_numpy(self.counts[rows.numpy()].toarray()))

    def comparable_values(self, rows: Tensor) -> Tensor:
        return log_normalise(self.fetch(rows).values)


def _checked(rows: RowSet) -> sparse.csr_array:
    counts = sparse.csr_array(rows.values, dtype=np.float32)
    if (wrong := ~((counts.data >= 0) & (counts.data % 1 == 0))).any():
        entry = int(wrong.argmax())
        row, feature = np.searchsorted(counts.indptr, entry, side="right"), counts.indices[entry]
        raise InputError(
            f"{rows.name}, row {row}, feature {(rows.features or range(counts.shape[1]))[feature]!r} is "
            f"{counts.data[entry]:g}, not a count. Give raw counts, from --data.layer if need be, or use clvm/cvae."
        )
    return counts
