"""A Trainer set up so that runs resume exactly and agree across process counts."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lsm.errors import InputError
from lsm.training.checkpoints import AtomicCheckpointIO
from lsm.training.progress import StageProgress

DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
PRECISIONS = {"None": "32-true", "32": "32-true", "64": "64-true", "bf16": "bf16-mixed"}

_WHOLE_EPOCHS = "Every row counts in each epoch. For a short run use --trainer.max_steps or max_epochs."
_WHOLE_SPLITS = "Every held-out row counts. Use --data.val_fraction and --data.test_fraction."
_PLANNED = "The model's own options, such as --model.epochs, set the length of training."
_CLIPPED = "Models that need it clip by themselves: see --model.max_gradient_norm."
# Trainer options that a model cannot honour: the values that are harmless, and our equivalent.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "accumulate_grad_batches": ((1,), "Raise --data.batch_size instead."),
    "gradient_clip_val": ((None,), _CLIPPED),
    "gradient_clip_algorithm": ((None,), _CLIPPED),
    "limit_train_batches": ((None,), _WHOLE_EPOCHS),
    "overfit_batches": ((0,), _WHOLE_EPOCHS),
    "fast_dev_run": ((False,), "Use --dry_run true, or --trainer.max_steps 1."),
    "barebones": ((False,), "Use --wandb.mode disabled and --trainer.enable_progress_bar false."),
    "limit_val_batches": ((None,), _WHOLE_SPLITS),
    "limit_test_batches": ((None,), _WHOLE_SPLITS),
    "limit_predict_batches": ((None,), "Results cover every row."),
    "val_check_interval": ((None,), "Use --trainer.check_val_every_n_epoch."),
    "min_epochs": ((None,), _PLANNED),
    "min_steps": ((None,), _PLANNED),
    "use_distributed_sampler": ((False,), "Each process already takes a slice of --data.batch_size."),
    "reload_dataloaders_every_n_epochs": ((0,), "Data is read once. --data.seed changes the split."),
    "sync_batchnorm": ((False,), "No model has batch normalisation."),
    "default_root_dir": ((None,), "Use --run_dir."),
    "enable_checkpointing": ((None, True), "Results come from the checkpoints. See --checkpoint_seconds."),
    "strategy": (("auto", "ddp"), "Several processes use DDP: give --trainer.devices."),
}


class TimeLimit(Timer):
    """Counts from each start. Lightning's would make a resumed run stop at once."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def check_options(options: dict[str, Any]) -> None:
    for name, (harmless, equivalent) in REFUSED.items():
        if options[name] not in harmless:
            raise InputError(f"--trainer.{name} cannot be {options[name]} here. {equivalent}")
    if precision(options) not in PRECISIONS.values():
        raise InputError(f"--trainer.precision {options['precision']} loses too many digits. Use 32, 64 or bf16-mixed.")
    if options["accelerator"] not in ("auto", "cpu", "gpu", "cuda"):
        raise InputError(
            f"--trainer.accelerator {options['accelerator']} is not supported, as the linear algebra needs "
            "float64. Use cpu or cuda."
        )


def precision(options: dict[str, Any]) -> str:
    return PRECISIONS.get(str(options["precision"]), str(options["precision"]))


def build_trainer(
    options: dict[str, Any], folder: Path, callbacks: Sequence[pl.Callback], loggers: Sequence[Logger]
) -> pl.Trainer:
    """Return a Trainer with the user's `options`, callbacks and loggers, and ours."""
    options = dict(options)
    callbacks = [*callbacks, *_listed(options.pop("callbacks"))]
    if options["enable_progress_bar"] is not False and not any(
        isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks
    ):
        callbacks.append(StageProgress())
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    plugins = [AtomicCheckpointIO(), *_listed(options["plugins"])]
    chosen = TorchElasticEnvironment.detect() or any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if SLURMEnvironment.detect() and not chosen:
        # Lightning's own requeue saves in the middle of a step, and to a file that all jobs in a directory share.
        plugins.append(SLURMEnvironment(auto_requeue=False))
    options.update(
        default_root_dir=folder,
        logger=[*loggers, *_listed(options["logger"])],
        plugins=plugins,
        max_epochs=-1 if options["max_epochs"] is None else options["max_epochs"],
        enable_model_summary=bool(options["enable_model_summary"]),
        precision=precision(options),
    )
    try:
        if (limit := options.pop("max_time")) is not None:
            callbacks.append(TimeLimit(limit, verbose=False))
        trainer = pl.Trainer(**options, callbacks=callbacks)
        if isinstance(trainer.strategy, DDPStrategy):
            # Every process computes the same buffers, so sending them at each step is waste.
            options["strategy"] = DDPStrategy(broadcast_buffers=False)
            trainer = pl.Trainer(**options, callbacks=callbacks)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The --trainer options cannot be used: {error}") from error
    return trainer


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and advice that does not apply, and undo its changes to the environment."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels, environment = [logger.level for logger in loggers], dict(os.environ)
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for advice in (
                ".*smaller than the logging interval",
                ".*configure_optimizers` returned `None`",
                ".*Total length of `list` across ranks is zero",
                ".*isinstance\\(treespec, LeafSpec\\)",
                "GPU available but not used",
                "You have overridden `transfer_batch_to_device`",
            ):
                warnings.filterwarnings("ignore", advice)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        for name in ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER"):
            if name not in environment:
                os.environ.pop(name, None)
