"""One fit, from a request to a finished run folder. The command and `lsm.train` both come here."""

import contextlib
import itertools
import logging
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import yaml

from lsm import options, presets, publishing
from lsm.errors import InputError, Interrupted
from lsm.fitted import IN_MEMORY, Fitted, from_checkpoint
from lsm.io.files import is_path, replacing
from lsm.parser import FitCLI, Request, flatten
from lsm.training import trainer as trainers
from lsm.training.checkpoints import Checkpointer, read_checkpoint, write_checkpoint
from lsm.training.distributed import in_company
from lsm.training.history import HistoryLogger
from lsm.training.run_folder import RunFolder
from lsm.training.tracking import WandbOptions, WandbTracker, local_checkpoint, new_run_id

log = logging.getLogger(__name__)

CONFIG_HEADER = "# Written by lsm. To repeat the run: python -m lsm.fit --config config.yaml\n"
# Options that belong to one invocation, and not to the run.
UNSAVED = ("run_dir", "ckpt_path", "dry_run")


class Run:
    """Checks everything on creation, and writes nothing until `fit`.

    `in_memory` holds the data that a Python caller passed in place of paths, by option, and `objects` any
    callbacks and loggers.
    """

    def __init__(
        self, request: Request, in_memory: dict[str, Any] | None = None, objects: dict[str, Any] | None = None
    ) -> None:
        cli = FitCLI(request)
        self.config = cli.plain_config()
        run_dir, ckpt_path, self.dry_run = (self.config.pop(name) for name in UNSAVED)
        name = cli.files[0].stem if cli.files else "run"
        self.folder = (
            RunFolder(Path(run_dir).expanduser()) if run_dir else RunFolder.unused(f"{presets.family(cli.task)}-{name}")
        )
        trainer_options = cli.trainer_options() | (objects or {})
        trainers.check_options(trainer_options)
        self.task = cli.classes.task(**self.config["model"])
        self.data = cli.classes.data(**{**self.config["data"], **(in_memory or {})})

        self.last_written = self._last_written()
        self.start = self._starting_checkpoint(ckpt_path)
        self.previous = read_checkpoint(self.start) if self.start else None
        self.continues_folder = self.start is not None and self._holds(self.start)
        self.history = HistoryLogger(self.folder.history)
        self.tracker = WandbTracker(WandbOptions(**self.config["wandb"]), self.folder)
        wandb_id = self.previous["wandb_id"] if self.previous else new_run_id()
        self.extras: dict[str, Any] = {"config": self.config, "wandb_id": wandb_id}
        checkpointer = Checkpointer(self.folder, self.extras, self.config["checkpoint_seconds"])
        self.trainer = trainers.build_trainer(
            trainer_options, self.folder.path, [checkpointer], [self.history, self.tracker]
        )
        if self.trainer.is_global_zero:
            self._check_nothing_is_overwritten()

        self.task.prepare(self.data, self.config["seed_everything"])
        self._settle_config()
        if self.previous:
            self._check_same_run(self.previous, trainers.precision(trainer_options))

    def _last_written(self) -> int | None:
        return self.folder.last.stat().st_mtime_ns if self.folder.last.exists() else None

    def _holds(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.folder.last.resolve().parent

    def _starting_checkpoint(self, ckpt_path: str | None) -> Path | None:
        folder = self.folder
        if ckpt_path in ("last", "best"):
            return getattr(folder, ckpt_path)
        # A requeued job repeats its --ckpt_path, but must go on from its own progress.
        if ckpt_path and (self._holds(Path(ckpt_path)) or not folder.last.exists()):
            return local_checkpoint(ckpt_path)
        return next(filter(Path.exists, (folder.last, folder.best)), None)

    def _check_nothing_is_overwritten(self) -> None:
        folder = self.folder
        if self.continues_folder:
            return
        ours = folder.config.exists() and folder.config.read_bytes().startswith(CONFIG_HEADER.encode())
        outputs = [folder.figures, folder.results, folder.plots, folder.report]
        for path in outputs if ours else [folder.config, folder.history, *outputs]:
            if path.exists():
                raise InputError(
                    f"{path} would be overwritten, and {folder.path} has no checkpoint to go on from. "
                    "Choose another --run_dir."
                )

    def _settle_config(self) -> None:
        """Record what the data decided, and paths that hold from any directory."""
        self.config["model"] = options.values(self.task)
        self.config["data"] = settled = options.values(self.data)
        for name in self.data.sources:
            if (source := settled[name]) is not None:
                settled[name] = str(Path(source).expanduser().absolute()) if is_path(source) else IN_MEMORY

    def _check_same_run(self, previous: dict[str, Any], precision: str) -> None:
        advice = "Repeat the original options, or choose another --run_dir."
        old, new = flatten(previous["config"]), flatten(self.config)
        moved = {f"data.{name}" for name in self.data.sources}
        fixed = [name for name in new if name.startswith(("data.", "model.")) and name not in moved]
        changed = [name for name in ("task", "dataset", "seed_everything", *fixed) if old.get(name) != new[name]]
        if previous["schema"]["fingerprint"] != self.data.fingerprint and "task" not in changed:
            hint = f", and with --{changed[0]} {old.get(changed[0])}" if changed else ""
            raise InputError(
                f"{self.start} was trained on different data{hint}. "
                "Give the original data and options, or choose another --run_dir."
            )
        if changed:
            name = changed[0]
            raise InputError(f"{self.start} was trained with --{name} {old.get(name)}, not {new[name]}. {advice}")
        if previous["float64"] != (precision == "64-true"):
            raise InputError(f"{self.start} was trained with another --trainer.precision. {advice}")

    def fit(self, publish: bool = True) -> Fitted | None:
        """Train and, if `publish`, write results and report. Only the first process returns the model."""
        if not self.trainer.is_global_zero:
            # The first process reports an interruption, and Lightning would kill it if another failed.
            with contextlib.suppress(Interrupted):
                self._train()
            return None
        log.info("\n".join(self.describe()))
        if self.dry_run:
            return None
        with self.folder.locked():
            if self._last_written() != self.last_written:
                raise InputError(f"Another job wrote to {self.folder.path} while this one started. Start it again.")
            self._open_folder()
            if publish:
                log.info(f"{'Resuming' if self.previous else 'Writing to'} {self.folder.path}")
            exit_code = 1
            try:
                fitted, progress = self._conclude(self._train())
                fitted.metrics = fitted.figures(self.data)
                if publish:
                    self._publish(fitted, progress)
                exit_code = 0
            finally:
                self.tracker.close(exit_code)
        return fitted

    def describe(self) -> list[str]:
        needed = max(1.0, self.task.memory / 1e6)
        return [*self.data.describe(), f"Training needs about {needed:,.0f} MB beside the data and the libraries."]

    def _open_folder(self) -> None:
        with replacing(self.folder.config) as partial:
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            partial.write_text(CONFIG_HEADER + text, encoding="utf-8")
        self.history.rewind(self.previous["progress"]["step"] if self.previous else -1)
        if self.previous and self.start and not self.continues_folder:
            # The best checkpoint so far has to come along, as no later epoch may beat it.
            beside = RunFolder(self.start.parent.parent).best
            best = read_checkpoint(beside) if beside.exists() else self.previous
            same = all(best["progress"][key] == self.previous["progress"][key] for key in ("best_score", "best_epoch"))
            write_checkpoint(best if same else self.previous, self.folder.best)
            write_checkpoint(self.previous, self.folder.last)
        self.tracker.start(self.extras["wandb_id"], self.config)

    def _train(self) -> torch.device:
        if not self.dry_run and self._has_work():
            with in_company(self.trainer.world_size):
                self.trainer.fit(self.task, datamodule=self.data, ckpt_path=self.start)
        return self.trainer.strategy.root_device

    def _has_work(self) -> bool:
        progress = self.previous["progress"] if self.previous else {"finished": False, "epoch": 0, "step": 0}
        trainer: pl.Trainer = self.trainer
        limits = ((trainer.max_epochs, progress["epoch"]), (trainer.max_steps, progress["step"]))
        at_limit = any(limit is not None and 0 <= limit <= done for limit, done in limits)
        if at_limit and not self.previous:
            raise InputError("--trainer.max_epochs and max_steps must be at least 1. Or use --dry_run true.")
        return not (progress["finished"] or at_limit)

    def _conclude(self, device: torch.device) -> tuple[Fitted, dict[str, Any]]:
        """Make both checkpoints ready for use. Return the best model, and how far training got."""
        progress: dict[str, Any] = {}
        fitted = None
        for path, other in itertools.permutations((self.folder.last, self.folder.best)):
            checkpoint = read_checkpoint(path if path.exists() else other)
            progress = progress or checkpoint["progress"]
            if fitted is None or checkpoint["progress"] != progress:
                fitted = from_checkpoint(checkpoint, device, self.data)
                with torch.no_grad():
                    fitted.task.conclude(self.data)
            weights = {name: value.cpu() for name, value in fitted.task.state_dict().items()}
            write_checkpoint(checkpoint | {"state_dict": weights}, path)
        assert fitted is not None
        return fitted, progress

    def _publish(self, fitted: Fitted, progress: dict[str, Any]) -> None:
        publishing.publish(fitted, self.data, progress, self.folder, self.tracker)
        if not progress["finished"]:
            limits = [name for name in ("max_epochs", "max_steps") if (self.config["trainer"][name] or -1) > 0]
            lifted = "".join(f" --trainer.{name} -1" for name in limits)
            log.info(f"To go on: {self.folder.resume_command(self.config)}{lifted}")
        log.info(f"Report: {self.folder.report}")
