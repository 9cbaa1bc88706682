"""The DataModule for a target and a background."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lsm.clvm import linear, sources
from lsm.clvm.sources import RowSet
from lsm.clvm.start import Sketch
from lsm.errors import InputError, listing
from lsm.options import Fraction, Source
from lsm.training.batches import Loader
from lsm.training.data import Data, Schema, TableOptions, fingerprint
from lsm.training.memory import require_memory
from lsm.training.noise import seeded_generator
from lsm.training.splits import TRAIN, split_groups

# Values that are handled at once.
CHUNK_VALUES = 1_000_000
SKETCH_VALUES = 10_000_000
FEWEST_ROWS = 4


class Rows(NamedTuple):
    """Target and background rows together. A training batch has the two in the proportion of the whole."""

    values: Tensor  # (rows, features), standardised; NaN marks a gap
    is_target: Tensor
    held_out: Tensor
    level: Tensor  # 1, but for the rows of `linear.summarise`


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
        self.em_rows: Rows | None = None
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
            self.schema |= self._scales()
        values, gaps = torch.empty(rows, features), 0
        for span, chunk in self._chunks():
            values[span] = chunk.sub_(self.schema["mean"]).div_(self.schema["spread"])
            gaps += int(chunk.isnan().count_nonzero())
        self.content, self.gap_share, self.megabytes = (
            self.rows_with(values),
            gaps / values.numel(),
            values.nbytes / 1e6,
        )

    def rows_with(self, values: Tensor) -> Rows:
        held_out = torch.from_numpy(self.split != TRAIN)
        return Rows(values, torch.from_numpy(self.is_target), held_out, torch.ones(len(values)))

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

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield row numbers and float64 copies of their values, so that a large set is never copied whole."""
        offset = 0
        for rows in self.sets:
            step = max(1, CHUNK_VALUES // rows.values.shape[1])
            for start in range(0, len(rows), step):
                chunk = torch.from_numpy(rows.dense(slice(start, start + step)))
                yield slice(offset + start, offset + start + len(chunk)), chunk
            offset += len(rows)

    def _scales(self) -> Schema:
        """Return the training rows' mean, and their spread about the mean of their own set."""
        features = self.sets[0].values.shape[1]
        count, mean, squares = torch.zeros(3, 2, features, dtype=torch.float64)
        present = torch.zeros(2, features, dtype=torch.bool)
        for rows, chunk in self._chunks():
            which = int(not self.is_target[rows.start])
            present[which] |= chunk.isfinite().any(0)
            chunk = chunk[torch.from_numpy(self.split[rows] == TRAIN)]
            # Chan's update, which loses nothing to an offset that is large beside the spread.
            added, step = chunk.isfinite().sum(0), (chunk.nanmean(0) - mean[which]).nan_to_num()
            share = added / (count[which] + added).clamp(min=1)
            squares[which] += (chunk - mean[which] - step).square_().nansum(0) + step.square() * share * count[which]
            mean[which] += step * share
            count[which] += added
        for rows_of_set, has_values in zip(self.sets, present, strict=True):
            if not has_values.all():
                index = int(has_values.int().argmin())
                name = (rows_of_set.features or range(features))[index]
                raise InputError(f"{rows_of_set.name}: column {name!r} has no values. Remove it from both sets.")
        total = count.sum(0).clamp(min=1)
        centre, variance = (mean * count).sum(0) / total, squares.sum(0) / total
        varies = variance > (1e-12 * centre.abs()).square()
        if not varies.any():
            raise InputError(f"{self.sets[0].name}: no feature varies within a set. Check the input.")
        if self.standardise is None:
            self.standardise = len(self.sets[0].shape) == 1
        spread = (variance.where(varies, 1) if self.standardise else variance.mean().expand(features)).sqrt()
        return {
            "mean": centre,
            "spread": spread,
            "set_means": ((mean - centre) * (count > 0) / spread).T.contiguous(),
            "target_variance": (squares[0] / count[0].clamp(min=1) / spread.square()).clamp(min=1e-3),
        }

    def prepare_em(self, summarise: bool) -> None:
        """Make an epoch pass over every row, held-out ones too, or over a summary that EM cannot tell from them."""
        if self.em_rows is not None:
            return
        self.em_rows = self.content
        rows, features = self.content.values.shape
        if not summarise or self.gap_share or rows < 8 * features:
            return
        parts = []
        for is_target, held_out in itertools.product((True, False), repeat=2):
            members = ((self.content.is_target == is_target) & (self.content.held_out == held_out)).nonzero()[:, 0]
            scatter, total = (torch.zeros(shape, dtype=torch.float64) for shape in ((features, features), features))
            for chunk in members.split(self.evaluation_batch_size()):
                values = self.content.values[chunk].double()
                scatter.addmm_(values.T, values)
                total += values.sum(0)
            if len(members):
                values, level = linear.summarise(scatter, total, len(members))
                flags = torch.tensor([is_target, held_out]).expand(len(level), 2)
                parts.append(Rows(values, flags[:, 0], flags[:, 1], level))
        self.em_rows = Rows(*map(torch.cat, zip(*parts, strict=True)))

    def train_dataloader(self) -> Loader[Rows]:
        loader = super().train_dataloader()
        if (stored := self.em_rows) is not None:
            loader.fetch = lambda rows: Rows(*(part[rows] for part in stored))
            loader.strata = [(stored.is_target == flag).nonzero()[:, 0].cpu() for flag in (True, False)]
        return loader

    def keep_on(self, device: torch.device) -> None:
        summarised = self.em_rows is not self.content
        super().keep_on(device)
        self.em_rows = self.em_rows if summarised else self.content

    def sketch(self, is_target: bool, robust: bool = False) -> Sketch:
        """Return a set's centred training rows, or a sample of them, with gaps at the mean: good for a start."""
        stored = self.em_rows or self.content
        members = ((stored.is_target == is_target) & ~stored.held_out).nonzero()[:, 0]
        if stored is self.content:
            most = max(1000, SKETCH_VALUES // stored.values.shape[1])
            members = members[torch.randperm(len(members), generator=seeded_generator(self.seed))[:most]]
        values, level = stored.values[members].double(), stored.level[members].double()
        values = torch.addr(values, level, self.schema["set_means"][:, 0 if is_target else 1], alpha=-1)
        if robust:
            values = values - values.nanmedian(0).values
            lengths = values.square().nanmean(1, keepdim=True).sqrt()
            values = values * (2 * lengths.nanmedian() / lengths).clamp(max=1).square()
        return Sketch(values.nan_to_num_(), float(level.square().sum()))

    def set_rows(self, is_target: bool, split: str | None = None) -> Tensor:
        rows = self.rows(split)
        return rows[torch.from_numpy(self.is_target)[rows] == is_target]

    def training_strata(self) -> Sequence[Tensor]:
        return [self.set_rows(True, "train"), self.set_rows(False, "train")]

    def evaluation_batch_size(self) -> int:
        return int(np.clip(CHUNK_VALUES // math.prod(self.schema["shape"]), 64, 4096))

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
    """The rows of interest: a table or an array. With set_column, the table of both sets."""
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
