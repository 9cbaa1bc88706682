"""The files of one run."""

import contextlib
import dataclasses
import shlex
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from lsm.errors import InputError
from lsm.own_classes import named_classes

LOCK = ".lock"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        # Jobs that start together, as in a sweep, must not choose the same one.
        return cls(Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M')}-{uuid.uuid4().hex[:4]}")

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def history(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def figures(self) -> Path:
        return self.path / "metrics.json"

    @property
    def results(self) -> Path:
        return self.path / "results"

    @property
    def plots(self) -> Path:
        return self.path / "plots"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def resume_command(self, config: dict[str, Any]) -> str:
        trust = [word for name in named_classes(config) for word in ("--trust", name)]
        return shlex.join(["python", "-m", "lsm.fit", "--resume", str(self.path), *trust])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other jobs out. The system frees the lock if this process dies."""
        lock = filelock.FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another job is writing to {self.path}. Wait for it, or choose another --run_dir."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --run_dir.") from error
        try:
            yield
        finally:
            lock.release()
