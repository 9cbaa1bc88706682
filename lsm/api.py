"""The Python interface. It imports torch only when called."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from lsm import presets
from lsm.errors import InputError, Interrupted, suggest
from lsm.messages import printing

if TYPE_CHECKING:
    from lsm.clvm.results import FittedCLVM
    from lsm.gppvae.results import FittedGPPVAE
    from lsm.nri.results import FittedNRI

GPPVAEPreset = Literal[
    "gppvae/default", "gppvae/rotated_mnist", "gppvae/paper_joint", "gppvae/paper_dis", "gppvae/cvae", "gppvae/livae"
]
CLVMPreset = Literal[
    "clvm/gaussian", "clvm/robust", "clvm/sparse", "clvm/ard", "clvm/cvae", "clvm/counts", "clvm/digits_on_grass"
]
NRIPreset = Literal[
    "nri/default", "nri/springs", "nri/charged", "nri/kuramoto", "nri/paper_mlp", "nri/paper_rnn", "nri/paper_small"
]


@overload
def train(preset: GPPVAEPreset, **options: Any) -> "FittedGPPVAE": ...
@overload
def train(preset: CLVMPreset, **options: Any) -> "FittedCLVM": ...
@overload
def train(preset: NRIPreset, **options: Any) -> "FittedNRI": ...
@overload
def train(preset: str | Path, **options: Any) -> Any: ...
def train(preset: str | Path, **options: Any) -> Any:
    """Fit a preset or a config file, and return the fitted model.

    Options are those of `python -m lsm.fit`, by their last name (`shared_dim=2`), their full name
    (`**{"model.shared_dim": 2}`) or in groups (`model={"shared_dim": 2}`). Data may be paths,
    arrays or DataFrames. Without `run_dir` nothing stays on disk, and W&B is off unless you set it.
    With `enable_progress_bar=False` nothing is printed.
    """
    from lsm.fitted import IN_MEMORY
    from lsm.io.files import is_path
    from lsm.parser import Request, flatten, plain
    from lsm.run import Run
    from lsm.training.trainer import quiet_lightning

    config = presets.read_config(presets.find_config(str(preset)))
    task = str(config.get("task"))
    own = presets.own_dataset(task)
    classes = presets.classes(task, own)
    owners = [
        ("model", classes.task),
        ("data", classes.data),
        ("data", presets.classes(task, config.get("dataset") or own).data),
    ]
    named = {_full_name(name, owners): value for name, value in flatten(options).items()}
    in_memory = {
        name: value
        for name in classes.data.sources
        if (value := named.get(f"data.{name}")) is not None and not is_path(value)
    }
    named |= {f"data.{name}": IN_MEMORY for name in in_memory}
    # A config holds only plain values, so callbacks and loggers that exist already go beside it.
    objects = {
        name: named.pop(f"trainer.{name}") for name in ("callbacks", "logger") if _is_live(named.get(f"trainer.{name}"))
    }
    messages = contextlib.nullcontext() if named.get("trainer.enable_progress_bar") is False else printing()
    with tempfile.TemporaryDirectory() as scratch, quiet_lightning(), messages:
        kept = named.get("run_dir") is not None
        publish = kept or named.get("wandb.mode", "disabled") != "disabled"
        if not kept:
            named = {"wandb.mode": "disabled", **named, "run_dir": scratch}
        overrides = {name: plain(value) for name, value in named.items()}
        run = Run(Request(["--config", str(preset)], overrides=overrides), in_memory, objects)
        if run.trainer.world_size > 1:
            # Lightning would start the caller's whole script again in each process.
            raise InputError("lsm.train uses one device. For several, run python -m lsm.fit, then lsm.load.")
        try:
            return run.fit(publish)
        except Interrupted as interruption:
            # A caller's `except Exception` must not swallow it.
            raise KeyboardInterrupt(str(interruption) if kept else "") from None


def load(run_dir_or_checkpoint: str | Path, device: str = "cpu", trust: Collection[str] = ()) -> Any:
    """Return the fitted model in a checkpoint, or in a run folder's best one.

    `trust` lists the `class_path` of each class of your own that the checkpoint may import.
    """
    from lsm.fitted import load_fitted

    return load_fitted(run_dir_or_checkpoint, device, trust)


def _is_live(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(not isinstance(item, str | dict | bool | None) for item in items)


def _full_name(name: str, owners: list[tuple[str, Any]]) -> str:
    import inspect

    from pytorch_lightning import Trainer

    top_level = ("run_dir", "seed_everything", "ckpt_path", "checkpoint_seconds", "dry_run")
    if name == "seed":
        return "seed_everything"
    if "." in name or name in top_level:
        return name
    known = {option: f"trainer.{option}" for option in inspect.signature(Trainer).parameters}
    for group, owner in owners:
        known |= {field.name: f"{group}.{field.name}" for field in dataclasses.fields(owner)}
    if name not in known:
        raise InputError(f"There is no option {name!r}. {suggest(name, [*known, *top_level])}")
    return known[name]
