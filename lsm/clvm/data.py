"""The DataModule for a target and a background."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lsm.clvm import scales, sources
from lsm.clvm.rows import RowPool, Rows
from lsm.clvm.sources import RowSet
from lsm.clvm.start import Sketch
from lsm.errors import InputError, listing
from lsm.memory import require_memory
from lsm.options import Fraction, Source
from lsm.training.data import Data, Schema, TableOptions, fingerprint
from lsm.training.splits import TRAIN, split_groups

EVALUATION_VALUES = 1_000_000
FEWEST_ROWS = 4
# With this many complete rows a feature, a summary of them is worth making.
SUMMARY_ROWS = 8


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PairedData(Data[Rows]):
    """Rows are numbered through the target and on through the background."""

    val_fraction: Fraction = 0.0
    """Share held out to choose the best checkpoint. The linear models need none."""
    standardise: bool | None = None
    """Whether to give each feature the same spread. By default yes, but not for images."""

    # The true target-only part of each target row, where an example knows it. It only scores.
    clean = cast(Any, None)

    def arrange(self, sets: list[RowSet], fitted: Schema | None) -> None:
        """`sets` holds the target and, unless this is new data, the background."""
        self.sets, self.sparse_input = sets, sparse.issparse(sets[0].values)
        self._summary: RowPool | None = None
        sizes = [len(rows) for rows in sets]
        shape = tuple(fitted["input_shape"]) if fitted else sets[0].shape
        for rows in sets:
            if rows.shape != shape:
                other = "the model's" if fitted else "the target's"
                raise InputError(
                    f"{rows.name} has rows of shape {rows.shape}, but {other} are {shape}. Give the same features."
                )
            if len(rows) < (1 if fitted else FEWEST_ROWS):
                raise InputError(f"{rows.name} has {len(rows)} rows, and at least {FEWEST_ROWS} are needed. Add rows.")
        self.is_target = np.arange(sum(sizes)) < sizes[0]
        self.groups = np.arange(sum(sizes))
        if all(rows.groups is not None for rows in sets):
            self.groups = np.unique(np.concatenate([rows.groups for rows in sets]), return_inverse=True)[1]
        self.fingerprint = fingerprint([*(part for rows in sets for part in rows.identity()), self.groups])
        self.split = self.all_test(sum(sizes)) if self.is_new(fitted) else self._split()
        self.store(fitted)

    def store(self, fitted: Schema | None) -> None:
        """Set the schema and the content."""
        rows, shape, names = len(self.split), list(self.sets[0].shape), self.sets[0].features
        features = math.prod(shape)
        require_memory(4.0 * rows * features, f"Holding {rows:,} rows of {features:,} features", "Give fewer.")
        self.schema = fitted or {"shape": shape, "features": names, "input_shape": shape, "input_features": names}
        if not fitted:
            self.standardise = len(shape) == 1 if self.standardise is None else self.standardise
            training = np.split(self.split == TRAIN, [len(self.sets[0])])
            self.schema |= scales.fit_scales(self.sets, training, self.standardise)
        values, gaps = scales.standardise(self.sets, self.schema["mean"].numpy(), self.schema["spread"].numpy())
        self.content = self.rows_with(torch.from_numpy(values))
        self.gap_share, self.megabytes = gaps / values.size, values.nbytes / 1e6

    def rows_with(self, values: Tensor) -> Rows:
        return Rows(values, torch.ones(len(values)), len(self.sets[0]))

    def fetch(self, rows: Tensor) -> Rows:
        return self.content.take(rows)

    def comparable_values(self, rows: Tensor) -> Tensor:
        """Return rows on a scale where Gaussian statistics make sense."""
        return self.fetch(rows).values.cpu()

    def _split(self) -> np.ndarray:
        """Hold out the same share of each set. A group with rows in both is a kind of its own."""
        in_target, in_background = (np.bincount(self.groups, rows) > 0 for rows in (self.is_target, ~self.is_target))
        kinds = (in_target + 2 * in_background)[self.groups]
        split = np.full(len(kinds), TRAIN)
        for kind, where in enumerate(("in the target", "in the background", "in both sets"), start=1):
            rows = kinds == kind
            # A stray group or two of one kind, beside enough of another, simply train.
            if rows.any() and (
                len(np.unique(self.groups[rows])) > 2 or not ((kinds == 3).any() and len(np.unique(kinds)) > 1)
            ):
                unit = f"{'rows' if self.sets[0].groups is None else 'groups'} {where}"
                split[rows] = split_groups(
                    self.groups[rows], self.val_fraction, self.test_fraction, self.seed + kind, unit
                )
        return split

    def pool(self, summarise: bool) -> RowPool:
        """Return every row, held-out ones too, or if allowed and worth it a summary of them."""
        pool = RowPool(self.content, torch.from_numpy(self.split != TRAIN))
        rows, features = self.content.values.shape
        if not summarise or self.gap_share or rows < SUMMARY_ROWS * features:
            return pool
        self._summary = self._summary or pool.summarised(self.schema["set_means"])
        return self._summary

    def sketch(self, is_target: bool, robust: bool = False, summarise: bool = False) -> Sketch:
        return self.pool(summarise).sketch(is_target, self.schema["set_means"], self.seed, robust)

    def set_rows(self, is_target: bool, split: str | None = None) -> Tensor:
        rows = self.rows(split)
        return rows[torch.from_numpy(self.is_target)[rows] == is_target]

    def training_strata(self) -> Sequence[Tensor]:
        return [self.set_rows(True, "train"), self.set_rows(False, "train")]

    def evaluation_batch_size(self) -> int:
        return int(np.clip(EVALUATION_VALUES // math.prod(self.schema["shape"]), 64, 4096))

    def describe(self) -> list[str]:
        carried = list(self.sets[0].carried)
        sizes = (
            f"{role}: {rows.name}, {len(rows):,} rows."
            for role, rows in zip(("Target", "Background"), self.sets, strict=False)
        )
        return [
            *sizes,
            f"{len(self.schema['mean']):,} features, with {self.gap_share:.1%} of values missing, in "
            f"{self.megabytes:,.1f} MB.",
            *[f"Carried along and not fitted: {listing(carried)}."] * bool(carried),
            self.describe_split("rows"),
            *self.notes,
        ]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContrastData(TableOptions, PairedData):
    """A target and a background with the same features."""

    target: Source | None = None
    """The rows of interest: a table, an array or a folder of images. With set_column, the table of both sets."""
    background: Source | None = None
    """Rows that have only the variation that you want to set aside."""
    id_column: str | None = None
    """A column that names each row in the results."""
    label_columns: list[str] | None = None
    """Columns that are carried into the results and never fitted."""
    group_column: str | None = None
    """A column such as the subject, whose rows are not independent and so stay together."""
    set_column: str | None = None
    """A column of one table that tells target from background."""
    background_values: list[str | int] | None = None
    """The values of set_column that mark the background. By default 'background'."""
    target_values: list[str | int] | None = None
    """The values of set_column that mark the target. By default all others."""

    annotations: Source | None = None
    """A table with a row for each of the target's, whose columns the column options name if that is no table."""
    layer: str | None = None
    """The layer of an .h5ad to read, in place of X."""

    sources = inputs = ("target", "background", "annotations")

    def read(self, fitted: Schema | None) -> None:
        if self.target is None or (not fitted and (self.background is None) == (self.set_column is None)):
            raise InputError("Give --data.target, and either --data.background or --data.set_column.")
        columns = sources.Columns(
            self.id_column, self.label_columns or [], self.group_column, self.set_column, self.layer
        )
        layout, features = self.table_format(), fitted and fitted["input_features"]
        target = sources.read_set(
            self.target,
            "--data.target",
            layout,
            columns,
            features or None,
            strict=not fitted,
            annotations=self.annotations,
        )
        sets, left_out = [target], 0
        if self.background is not None:
            sets.append(sources.read_set(self.background, "--data.background", layout, columns, target.features, False))
            if not fitted and self.group_column and sets[1].groups is None:
                raise InputError(
                    f"{sets[1].name} has no column {self.group_column!r}. Both sets need --data.group_column."
                )
        elif self.set_column is not None and self.set_column in target.carried:
            marks = [[str(value) for value in values or ()] for values in (self.target_values, self.background_values)]
            *sets, left_out = sources.divide(
                target, self.set_column, marks[0] or None, marks[1] or ["background"], not fitted
            )
        self.arrange([rows for rows in sets if len(rows) or not fitted or rows is sets[0]], fitted)
        self.notes += [f"{left_out:,} rows are in neither set and are left out."] * bool(left_out)
