"""What every family's LightningModule shares: its place in training, updates and logging."""

import dataclasses
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

import pytorch_lightning as pl
import torch
from torch import Tensor
from torchmetrics import Metric

from lsm import options
from lsm.errors import TrainingError
from lsm.memory import require_memory
from lsm.own_classes import require_trust
from lsm.training.batches import Batch, Content, Loader, Shuffle
from lsm.training.data import Data, Schema
from lsm.training.distributed import sum_in_place
from lsm.training.noise import RowNoise

FORMAT_VERSION = 1
# Held-out figures draw their noise from here, so that they do not vary from epoch to epoch.
EVALUATION_EPOCH = -1
AFTER_NAN = "The last checkpoint is from before that. Look for extreme values in the data, or lower the learning rate."


@dataclasses.dataclass
class Progress:
    """Where training stands. Lightning's own counters are set from this on a resume."""

    epoch: int = 0
    batch: int = 0  # Batches done in this epoch.
    step: int = 0  # Updates of the parameters.
    best_score: float = math.inf
    best_epoch: int = -1
    finished: bool = False


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Task(pl.LightningModule, Generic[Content]):
    """A model and its training. Its fields are the `--model.*` options.

    The networks are built once the data's schema is known, from a DataModule or a checkpoint.
    """

    # The validation figure, lower being better, that picks the best checkpoint. Without it the last is.
    monitor: ClassVar[str | None] = None
    # The figures on the progress bar.
    headline: ClassVar[tuple[str, ...]] = ("train/loss",)

    def __post_init__(self) -> None:
        super().__init__()
        options.check_ranges(self, "model")
        self.automatic_optimization = False
        self.schema: Schema = {}
        self.seed = 0
        self.memory = 0.0  # The bytes that training is expected to take beside the data.
        self.progress = Progress()
        self.figures: dict[str, float] = {}  # From the latest validation or test.
        self.shown: dict[str, float] = {}  # The latest of everything logged.
        self._unchecked: list[tuple[int, list[str], Tensor]] = []
        self._rows_timed, self._timed_from = 0, 0.0
        self._constants: dict[tuple[str, torch.device], Tensor] = {}

    # What a family implements.

    def check_data(self, data: Any) -> None:
        """Refuse data that this model cannot take."""

    def settle_options(self, data: Any) -> None:
        """Give a value to each option that was left to the data."""

    def build(self) -> None:
        """Create the networks and metrics from `schema` and the options."""
        raise NotImplementedError

    def initialise(self, data: Any) -> None:
        """Set starting values that need the data itself."""

    def planned_epochs(self) -> int:
        raise NotImplementedError

    def stage(self) -> str:
        raise NotImplementedError

    def train_on(self, batch: Batch[Content]) -> None:
        raise NotImplementedError

    def score(self, batch: Batch[Content], data: Any, split: str) -> None:
        """Add a held-out batch to the metrics."""
        raise NotImplementedError

    def close_epoch(self) -> None:
        """Act on the figures of a completed epoch."""

    def conclude(self, data: Any) -> None:
        """Add to a trained model what only its use needs. This must not change how training would go on."""

    # Building, saving and resuming.

    def prepare(self, data: Data[Content], seed: int) -> None:
        """Build a new model for `data`, leaving the global random state alone."""
        self.schema = {**data.load().schema, "fingerprint": data.fingerprint}
        self.seed = seed
        self.check_data(data)
        self.settle_options(data)
        self._build_seeded()
        # Weights, gradients, two moments, and a checkpoint's copy.
        self.reserve(7.0 * sum(weight.nbytes for weight in self.parameters()), "This model", "Make it smaller.")
        self.initialise(data)

    def reserve(self, size: float, job: str, fix: str) -> None:
        """Count `size` bytes towards the memory that training needs, and refuse if that is too much."""
        self.memory += size
        require_memory(self.memory, job, fix)

    def _build_seeded(self) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.build()
        self.hparams.update(options.values(self))

    if TYPE_CHECKING:
        # Lightning's is typed as possibly a string, which it never is.
        dtype: Any

    def constant(self, name: str) -> Tensor:
        """Return a tensor of the schema on the model's device, in its own precision."""
        if (name, self.device) not in self._constants:
            with torch.inference_mode(False):
                self._constants[name, self.device] = self.schema[name].to(self.device)
        return self._constants[name, self.device]

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        if not self.schema:
            self.prepare(self.data, torch.initial_seed() % 2**32)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, trust: Collection[str] = (), **given: Any) -> Self:
        """As in Lightning, but a checkpoint imports only the classes in `trust`, and never unpickles code."""
        stored = torch.load(checkpoint_path, map_location="meta", weights_only=True)
        require_trust(stored.get("hyper_parameters"), trust, checkpoint_path)
        given["weights_only"] = True
        return super().load_from_checkpoint(checkpoint_path, *args, **given)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()
        # A step on a bad gradient shows in the loss only at the next one.
        if not torch.stack([weight.sum() for weight in self.parameters()]).isfinite().all():
            raise TrainingError(f"The weights stopped being finite at step {self.progress.step}. {AFTER_NAN}")
        # Lightning cannot restart in mid-epoch exactly. It is always put at an epoch's start instead,
        # and the batches already done are passed over.
        del checkpoint["loops"]
        checkpoint.update(
            format_version=FORMAT_VERSION,
            schema=self.schema,
            seed=self.seed,
            progress=dataclasses.asdict(self.progress),
            float64=self.dtype == torch.float64,
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        built = bool(self.schema)
        self.schema, self.seed = checkpoint["schema"], checkpoint["seed"]
        self.progress = Progress(**checkpoint["progress"])
        if not built:
            self._build_seeded()
        if checkpoint["float64"]:
            # Lightning converts the model only after loading, which would round the weights.
            self.double()

    def on_fit_start(self) -> None:
        self.data.keep_on(self.device)
        epochs = self.trainer.fit_loop.epoch_progress
        for counter in (epochs.current, epochs.total):
            for name in ("ready", "started", "processed", "completed"):
                setattr(counter, name, self.progress.epoch)
        self._set_global_step()
        self.trainer.should_stop = self.progress.finished
        self._timed_from = time.monotonic()

    def _set_global_step(self) -> None:
        # Lightning counts optimiser calls, of which EM makes none.
        steps = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        steps.total.ready = steps.total.completed = self.progress.step

    # Training.

    def shuffle(self) -> Shuffle:
        return Shuffle(self.seed, self.progress.epoch, self.progress.batch)

    def training_loader(self, data: Any) -> Loader[Content]:
        return Loader(data.fetch, data.training_strata(), data.batch_size, self.shuffle)

    def noise(self, batch: Batch[Content], epoch: int | None = None) -> RowNoise:
        if epoch is None:
            epoch = self.progress.epoch if self.training else EVALUATION_EPOCH
        return RowNoise(self.seed, epoch, batch.rows, torch.promote_types(self.dtype, torch.float32))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch.to(device, self.dtype)

    def batches(self, loader: Iterable[Batch[Content]]) -> Iterator[Batch[Content]]:
        """Iterate outside Lightning's loops."""
        return (batch.to(self.device, self.dtype) for batch in loader)

    def training_step(self, batch: Batch[Content], batch_idx: int) -> None:
        if batch.content is not None:
            self._rows_timed += batch.size
            self.train_on(batch)
            self.progress.batch += 1

    def epoch_complete(self) -> bool:
        return self.progress.batch >= self.trainer.num_training_batches

    def backpropagate(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Set the gradients of the sum of `terms`, and return the terms, both summed over processes.

        DDP would average, which is wrong for uneven slices, so each process passes its own rows' share.
        """
        self.zero_grad()
        stacked = torch.stack(list(terms.values()))
        stacked.sum().backward()
        totals = stacked.detach().clone()
        sum_in_place([totals, *(weight.grad for weight in self.parameters() if weight.grad is not None)])
        return dict(zip(terms, totals, strict=True))

    def update(self, terms: Mapping[str, Tensor], rate_scale: float = 1.0) -> None:
        """Step along the present gradients, at `rate_scale` times each group's `base_lr`."""
        optimizer = self.trainer.optimizers[0]
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate_scale
        # Lightning runs the whole step under autocast, which must not reach the optimiser's algebra.
        with torch.autocast(self.device.type, enabled=False):
            optimizer.step()
        self.count_step(terms, learning_rate=optimizer.param_groups[0]["lr"])

    def count_step(self, terms: Mapping[str, Tensor], **others: float) -> None:
        """Note one update of the parameters, whose loss was the sum of `terms`."""
        self.progress.step += 1
        self._set_global_step()
        values = torch.stack(list(terms.values()))
        # Looking at a value makes the host wait for a GPU, so they are checked in bulk.
        self._unchecked.append((self.progress.step, list(terms), values))
        ends_epoch = self.progress.batch + 1 >= self.trainer.num_training_batches
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if ends_epoch or (interval and self.progress.step % interval == 0):
            self.check_finite()
            now = time.monotonic()
            figures = {"loss": values.sum().item(), **dict(zip(terms, values.tolist(), strict=True))}
            figures |= {**others, "rows_per_second": self._rows_timed / max(now - self._timed_from, 1e-9)}
            self._rows_timed, self._timed_from = 0, now
            self.record({f"train/{name}": value for name, value in figures.items()})

    def check_finite(self) -> None:
        unchecked, self._unchecked = self._unchecked, []
        if not unchecked or torch.cat([values for _, _, values in unchecked]).isfinite().all():
            return
        for step, names, values in unchecked:
            for name, value in zip(names, values.tolist(), strict=True):
                if not math.isfinite(value):
                    raise TrainingError(f"The loss term {name!r} became {value} at step {step}. {AFTER_NAN}")

    def record(self, figures: Mapping[str, float]) -> None:
        """Send figures to the loggers, the progress bar and any callback that monitors them."""
        self.shown.update(figures)
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in figures.items()})
        row: dict[str, Any] = {"epoch": self.progress.epoch, "stage": self.stage(), **figures}
        for logger in self.trainer.loggers:
            logger.log_metrics(row, step=self.progress.step)

    def on_train_epoch_end(self) -> None:
        # Lightning also calls this when it stops in mid-epoch.
        if not self.epoch_complete():
            return
        progress = self.progress
        self.close_epoch()
        score = self.figures.get(self.monitor or "", math.nan)
        if score < progress.best_score:
            progress.best_score, progress.best_epoch = score, progress.epoch
        self.figures = {}
        progress.epoch, progress.batch = progress.epoch + 1, 0
        progress.finished |= progress.epoch >= self.planned_epochs()
        self.trainer.should_stop |= progress.finished

    # Held-out figures.

    def validation_step(self, batch: Batch[Content], batch_idx: int) -> None:
        self.score(batch, self.data, "val")

    def test_step(self, batch: Batch[Content], batch_idx: int) -> None:
        self.score(batch, self.data, "test")

    def collect_figures(self) -> dict[str, float]:
        """Compute and reset each metric that was updated. A metric computes a dict of named figures."""
        figures: dict[str, float] = {}
        for metric in self.modules():
            if isinstance(metric, Metric) and metric.update_called:
                figures |= {name: value.item() for name, value in metric.compute().items()}
                metric.reset()
        return figures

    def on_validation_epoch_end(self) -> None:
        figures = self.collect_figures()
        fitting = self.trainer.state.fn == "fit"
        # A validation forced by stopping in mid-epoch must leave no trace that an unbroken run lacks.
        if not fitting or (not self.trainer.sanity_checking and self.epoch_complete()):
            self.figures = figures
            self.record({f"val/{name}": value for name, value in figures.items()})

    def on_test_epoch_end(self) -> None:
        self.figures = self.collect_figures()
        self.log_dict({f"test/{name}": value for name, value in self.figures.items()}, rank_zero_only=True)


def warm_then_decay(step: int, total: int, warm_up: int = 30) -> float:
    """Return a factor on the learning rate: a short rise, a plateau, then a line down over the last half."""
    return min(1.0, (step + 1) / warm_up, 2 * max(total - step, 1) / total)
