"""Reading and writing checkpoints, and deciding when to."""

import io
import pickle
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from lsm.errors import InputError, Interrupted
from lsm.io.files import replacing
from lsm.training.distributed import HostVote
from lsm.training.run_folder import RunFolder
from lsm.training.task import FORMAT_VERSION

# An epoch's end is saved unless that would make saving more than this share of the time.
SAVING_SHARE = 0.03
# Processes agree on whether to save about this often. At every step, they would wait for each other twice.
VOTE_SECONDS, MOST_STEPS_A_VOTE = 0.3, 20


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Give the path of a .ckpt file or a run folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, KeyError, IndexError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is cut short, damaged, or holds more than weights and settings. Copy it again, or use "
            "another checkpoint of the run."
        ) from error
    if not isinstance(checkpoint, dict) or not {"format_version", "config"} <= checkpoint.keys():
        raise InputError(f"{path} was not written by lsm.fit or lsm.train. Give one of their checkpoints.")
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {checkpoint['format_version']}, and this version of lsm reads up to "
            f"{FORMAT_VERSION}. Upgrade lsm."
        )
    return checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    # torch reports a full disk as an obscure RuntimeError, so it writes to memory.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(path) as partial:
        partial.write_bytes(buffer.getbuffer())


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        return read_checkpoint(Path(path))


class Checkpointer(Checkpoint):
    """Saves `last.ckpt` by epoch, by the clock, on a signal and at the end, and `best.ckpt` on a gain.

    `extras` joins every checkpoint.
    """

    def __init__(self, folder: RunFolder, extras: dict[str, Any], every_seconds: float) -> None:
        self.folder, self.extras, self.every_seconds = folder, extras, every_seconds
        self.signal_number = 0
        self.saved_at, self.saving_took = time.monotonic(), 0.0

    def on_save_checkpoint(self, trainer: pl.Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.extras)

    def on_train_start(self, trainer: pl.Trainer, task: Any) -> None:
        self.vote, self.voted_at, self.steps_a_vote, self.steps_to_vote = HostVote(), time.monotonic(), 1, 1
        # These replace Lightning's handlers, which save nothing. It restores the originals afterwards.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.signal_number:
            raise KeyboardInterrupt
        self.signal_number = number

    def on_train_batch_end(self, trainer: pl.Trainer, task: Any, *_: Any) -> None:
        # After an epoch's last batch, validation comes first.
        self.steps_to_vote -= 1
        if self.steps_to_vote <= 0 and not task.epoch_complete():
            self._save_if(trainer, task, self.every_seconds)

    def on_train_epoch_end(self, trainer: pl.Trainer, task: Any) -> None:
        progress = task.progress
        gained = progress.batch == 0 and progress.best_epoch == progress.epoch - 1
        if gained and progress.best_epoch >= 0:
            self._save(trainer, self.folder.best)
        self._save_if(trainer, task, min(self.every_seconds, self.saving_took / SAVING_SHARE))

    def on_train_end(self, trainer: pl.Trainer, task: Any) -> None:
        self._save_last(trainer, task)

    def _save_if(self, trainer: pl.Trainer, task: Any, interval: float) -> None:
        now = time.monotonic()
        due, slow = now - self.saved_at >= interval, now - self.voted_at >= min(VOTE_SECONDS, self.every_seconds)
        signal_number, save, slow_anywhere = self.vote.largest([self.signal_number, due, slow])
        if trainer.world_size > 1:
            self.steps_a_vote = (
                max(1, self.steps_a_vote // 2) if slow_anywhere else min(self.steps_a_vote + 1, MOST_STEPS_A_VOTE)
            )
        self.voted_at, self.steps_to_vote = now, self.steps_a_vote
        if signal_number or save:
            self._save_last(trainer, task)
        if signal_number:
            raise Interrupted(
                signal_number,
                f"Stopped by {signal.Signals(signal_number).name} and saved. To go on, run:\n"
                f"  {self.folder.resume_command(self.extras['config'])}",
            )

    def _save_last(self, trainer: pl.Trainer, task: Any) -> None:
        started = time.monotonic()
        if task.progress.best_epoch < 0:
            # Nothing has been validated, so the latest is the best there is.
            self._save(trainer, self.folder.best)
        self._save(trainer, self.folder.last)
        self.saved_at = time.monotonic()
        self.saving_took = self.saved_at - started

    def _save(self, trainer: pl.Trainer, path: Path) -> None:
        trainer.save_checkpoint(path, weights_only=False)
