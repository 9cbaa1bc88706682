"""What every family's DataModule shares: splits, loaders and the identity of the data."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, Literal, Self

import numpy as np
import pytorch_lightning as pl
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from lsm import options
from lsm.io.tables import TableFormat
from lsm.options import Count, Fraction, Whole
from lsm.training.batches import Content, Loader, take_rows
from lsm.training.splits import SPLITS, TEST

# What a model must know of its data: sizes, names and scales. Checkpoints keep it, so it holds only
# tensors, numbers, strings, lists and dicts.
Schema = dict[str, Any]

# The share of a GPU's free memory that the data may take in order to stay there.
RESIDENT_SHARE = 0.4
HASHED_VALUES = 1_000_000


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Data(pl.LightningDataModule, Generic[Content]):
    """A data set. A family implements `read`."""

    batch_size: Count | None = None
    """Rows a step, over all processes together. By default it follows from the data."""
    val_fraction: Fraction = 0.1
    """Share held out to choose the best checkpoint."""
    test_fraction: Fraction = 0.1
    """Share held out for the final figures."""
    seed: Whole = 0
    """Seed of the split, and of generated data."""

    # Options that name data. They may change between runs as long as the content does not.
    sources: ClassVar[tuple[str, ...]] = ()
    # The sources that new data replaces together.
    inputs: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__init__()
        options.check_ranges(self, "data")
        self.schema: Schema = {}
        self.fingerprint = ""
        self.notes: list[str] = []  # What was left out of the input.
        self.content: Content
        self.split: NDArray[np.int64]

    def read(self, fitted: Schema | None) -> None:
        """Set `schema`, `fingerprint`, `content` and `split`, and any option left to the data.

        `content` is a NamedTuple of tensors with a row each, of which the first is the large one. Given the
        schema of a fitted model, conform to it.
        """
        raise NotImplementedError

    def describe(self) -> list[str]:
        """Return what was understood of the input, a sentence a line."""
        raise NotImplementedError

    def load(self, fitted: Schema | None = None) -> Self:
        if not self.fingerprint:
            self.read(fitted)
        return self

    def is_new(self, fitted: Schema | None) -> bool:
        """Say whether this is other data than the model was fitted to. All of it then counts as test."""
        return fitted is not None and fitted["fingerprint"] != self.fingerprint

    def all_test(self, rows: int) -> NDArray[np.int64]:
        return np.full(rows, TEST)

    def rows(self, split: str | None = None) -> Tensor:
        if split is None:
            return torch.arange(len(self.split))
        return torch.from_numpy(np.flatnonzero(self.split == SPLITS.index(split)))

    def split_names(self) -> NDArray[np.str_]:
        return np.array(SPLITS)[self.split]

    def describe_split(self, unit: str) -> str:
        train, val, test = (len(self.rows(split)) for split in SPLITS[:3])
        return f"{train:,} {unit} to train on, {val:,} to validate and {test:,} to test."

    def fetch(self, rows: Tensor) -> Content:
        return take_rows(self.content, rows)

    def keep_on(self, device: torch.device) -> None:
        """Move the bulk of the data to a GPU once, if it fits, so that no step has to copy it."""
        content: Any = self.content
        if device.type == "cpu" or content[0].nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self.content = content._make([content[0].to(device), *content[1:]])

    def training_strata(self) -> Sequence[Tensor]:
        return [self.rows("train")]

    def evaluation_batch_size(self) -> int:
        assert self.batch_size is not None
        return 4 * self.batch_size

    def loader(self, split: str | None = None) -> Loader[Content]:
        """Return the rows of a split, or all rows, in order."""
        return Loader(self.fetch, [self.rows(split)], self.evaluation_batch_size())

    def steps_per_epoch(self) -> int:
        assert self.batch_size is not None
        return len(Loader(self.fetch, self.training_strata(), self.batch_size))

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        task: Any = self.trainer.lightning_module
        self.load(task.schema or None)

    def train_dataloader(self) -> Loader[Content]:
        assert self.trainer is not None
        task: Any = self.trainer.lightning_module
        return task.training_loader(self)

    def val_dataloader(self) -> Loader[Content] | list[Loader[Content]]:
        return self.loader("val") if len(self.rows("val")) else []

    def test_dataloader(self) -> Loader[Content]:
        return self.loader("test")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TableOptions:
    """Options that settle how a text table is read, where the file alone does not."""

    separator: str | None = None
    """What separates a table's columns: a character, 'tab' or 'space'. Found by default."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Found by default."""
    header_row: Whole | None = None
    """The line that holds the column names, from 1, or 0 if there is none. Found by default."""
    encoding: str | None = None
    """A table's text encoding, if not Unicode or Windows-1252."""

    def table_format(self) -> TableFormat:
        return TableFormat(self.separator, self.decimal, self.header_row, self.encoding)


def fingerprint(parts: Iterable[Any]) -> str:
    """Hash arrays by content, and anything else by its repr."""
    digest = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            digest.update(repr((part.shape, part.dtype.str)).encode())
            # In pieces, as a strided array has to be copied.
            for piece in np.array_split(part, 1 + part.size // HASHED_VALUES):
                digest.update(np.ascontiguousarray(piece).data)
        else:
            digest.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()
