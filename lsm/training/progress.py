"""One progress bar for the whole run, with the stage and the figures that matter."""

import time
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

# A log file cannot redraw a bar, so it gets a line this often.
LINE_SECONDS = 10


class StageProgress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bar: Progress | None = None
        self.printed_at = 0.0

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def on_train_start(self, trainer: pl.Trainer, task: Any) -> None:
        console = Console(stderr=True)
        if self.enabled and console.is_terminal:
            text = TextColumn("{task.description}", markup=False)
            columns = BarColumn(20), TimeElapsedColumn(), TimeRemainingColumn(), text
            self.bar = Progress(*columns, console=console, refresh_per_second=2)
            self.bar_id = self.bar.add_task("", total=task.planned_epochs(), completed=task.progress.epoch)
            self.bar.start()

    def on_train_batch_end(self, trainer: pl.Trainer, task: Any, *_: Any) -> None:
        if self.bar is not None:
            done = task.progress.epoch + task.progress.batch / trainer.num_training_batches
            self.bar.update(self.bar_id, completed=done, description=status(task, task.progress.epoch + 1))
        elif self.enabled and task.shown and time.monotonic() - self.printed_at > LINE_SECONDS:
            self._print_line(task, task.progress.epoch + 1)

    def on_train_end(self, trainer: pl.Trainer, task: Any) -> None:
        progress = task.progress
        if self.bar is not None:
            if progress.finished:
                self.bar.update(self.bar_id, completed=task.planned_epochs())
            self.bar.stop()
        elif self.enabled:
            self._print_line(task, progress.epoch + (progress.batch > 0))

    def on_exception(self, trainer: pl.Trainer, task: Any, exception: BaseException) -> None:
        if self.bar is not None:
            self.bar.stop()

    def _print_line(self, task: Any, epoch: int) -> None:
        self.printed_at = time.monotonic()
        Console(stderr=True).out(status(task, epoch), highlight=False)


def status(task: Any, epoch: int) -> str:
    names = [name for name in task.headline if name in task.shown]
    figures = "".join(f"  {name} {task.shown[name]:.4g}" for name in names)
    return f"{task.stage()}  epoch {epoch}/{task.planned_epochs()}{figures}"
