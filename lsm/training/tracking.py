"""Weights & Biases, on a thread of its own, so that a slow or absent service never holds up training."""

import dataclasses
import functools
import logging
import os
import queue
import shlex
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lsm.errors import InputError
from lsm.options import Positive
from lsm.training.run_folder import RunFolder

log = logging.getLogger(__name__)

ARTIFACT_SCHEME = "wandb://"
ARTIFACT_SECONDS = 1800
CONNECT_SECONDS = 15
TABLE_ROWS, TABLE_COLUMNS = 1000, 20


@dataclasses.dataclass
class WandbOptions:
    """Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """With 'auto', WANDB_MODE if set; else online if you are logged in, and offline if not."""
    project: str | None = None
    """The project. By default WANDB_PROJECT, or else 'lsm'."""
    entity: str | None = None
    """The team or user that owns the project."""
    name: str | None = None
    """The run's name. By default the run folder's."""
    log_samples: bool = False
    """Also send pictures and tables that show your own samples, rows or tracks."""
    log_checkpoints: bool = False
    """Send the checkpoints as an artifact, every half hour and at the end."""
    upload_seconds: Positive = 60.0
    """How long to wait at the end for uploads. What is left stays in the run folder, for wandb sync."""


def new_run_id() -> str:
    # A sweep's agent has made the run already, and the client then ignores any other id.
    return (os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")) or uuid.uuid4().hex[:12]


@functools.cache
def local_checkpoint(path: str) -> Path:
    """Return the file that --ckpt_path names, after downloading it if it is an artifact."""
    if not path.startswith(ARTIFACT_SCHEME):
        return Path(path).expanduser()
    import wandb

    try:
        artifact = wandb.Api(timeout=CONNECT_SECONDS).artifact(path.removeprefix(ARTIFACT_SCHEME))
        return RunFolder(Path(artifact.download(str(Path("runs", "artifacts", artifact.digest).absolute())))).last
    except (wandb.Error, ValueError) as error:
        raise InputError(
            f"{path} cannot be downloaded: {error}. Log in to W&B, and give "
            f"{ARTIFACT_SCHEME}ENTITY/PROJECT/checkpoints-RUN_ID:latest."
        ) from error


class WandbTracker(Logger):
    """One W&B run a fit. Only the first process may call `start`; elsewhere this does nothing."""

    name = "wandb"
    version = 0

    def __init__(self, options: WandbOptions, folder: RunFolder) -> None:
        super().__init__()
        self.options, self.folder = options, folder
        self.parting = ""  # What to tell the user at the end.
        self._jobs: queue.SimpleQueue[Callable[[Any], Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._checkpoints_sent_at, self._exit_code = time.monotonic(), 1

    def start(self, run_id: str, config: dict[str, Any]) -> None:
        if self.options.mode != "disabled":
            self._thread = threading.Thread(target=self._serve, args=(run_id, config), daemon=True)
            self._thread.start()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # W&B drops a row whose own step is not new, as after a resume, so ours is an ordinary column.
        row = {"trainer/global_step": step, **metrics}
        self._submit(lambda run: run.log(row))
        if time.monotonic() - self._checkpoints_sent_at > ARTIFACT_SECONDS:
            self._checkpoints_sent_at = time.monotonic()
            self._submit(self._send_checkpoints)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`start` sends the whole config."""

    def log_results(
        self, summary: Mapping[str, Any], pictures: Mapping[str, Path], tables: Mapping[str, pd.DataFrame]
    ) -> None:
        def send(run: Any) -> None:
            import wandb

            run.log({f"plots/{name}": wandb.Image(str(path)) for name, path in pictures.items()})
            run.summary.update(dict(summary))
            # These come last, as they need an answer from the server.
            parts = {name: table.iloc[:TABLE_ROWS, :TABLE_COLUMNS] for name, table in tables.items()}
            run.log({f"tables/{name}": wandb.Table(dataframe=part) for name, part in parts.items()})

        self._submit(send)

    def close(self, exit_code: int) -> None:
        if self._thread is None:
            return
        self._submit(self._send_checkpoints)
        self._exit_code = exit_code
        self._jobs.put(None)
        self._thread.join(2 * CONNECT_SECONDS + self.options.upload_seconds)
        if self._thread.is_alive():
            self._note_unfinished()
        if self.parting:
            log.info(self.parting)

    def _finish(self, run: Any) -> None:
        try:
            run.finish(self._exit_code)
        except TimeoutError:
            self._note_unfinished()

    def _note_unfinished(self) -> None:
        self.parting = f"W&B has not finished uploading. To upload the rest: {self._sync_command('*run')}"

    def _sync_command(self, prefix: str) -> str:
        return f"wandb sync {shlex.quote(str(self.folder.path / 'wandb'))}/{prefix}-*"

    def _send_checkpoints(self, run: Any) -> None:
        import wandb

        if not (self.options.log_checkpoints and self.folder.last.exists()):
            return
        artifact = wandb.Artifact(f"checkpoints-{run.id}", "model")
        for path in (self.folder.last, self.folder.best):
            # `add_file` opens a file twice, and training may replace it in between.
            with artifact.new_file(path.relative_to(self.folder.path).as_posix(), "wb") as copy:
                copy.write(path.read_bytes())
        run.log_artifact(artifact)

    def _submit(self, job: Callable[[Any], Any]) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._jobs.put(job)

    def _serve(self, run_id: str, config: dict[str, Any]) -> None:
        try:
            run = self._open(run_id, config)
            run.define_metric("*", step_metric="trainer/global_step")
            try:
                while (job := self._jobs.get()) is not None:
                    job(run)
            finally:
                self._finish(run)
        except Exception as error:
            log.warning(f"W&B failed ({error}). Training goes on, and metrics.csv has every value.")

    def _open(self, run_id: str, config: dict[str, Any]) -> Any:
        import wandb
        from wandb.sdk.lib import wbauth

        # Their code and command line stay with the user, and the terminal stays with the progress bar.
        settings: dict[str, Any] = {"console": "off", "silent": True, "disable_git": True, "save_code": False}
        settings |= {"x_disable_meta": True, "x_save_requirements": False, "init_timeout": CONNECT_SECONDS}
        user = wandb.setup().settings
        mode = user.mode if self.options.mode == "auto" else self.options.mode

        def init(mode: Any, run_id: str) -> Any:
            # Without a limit the client waits for an absent server for ever, even at exit.
            limit: dict[str, Any] = {"finish_timeout": self.options.upload_seconds, "finish_timeout_raises": True}
            return wandb.init(
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=self.folder.path.absolute(),  # The client's service may have been started elsewhere.
                project=self.options.project or user.project or "lsm",
                entity=self.options.entity,
                name=self.options.name or user.run_name or self.folder.path.resolve().name,
                config=config,
                reinit="create_new",
                settings=wandb.Settings(**settings, **(limit if mode == "online" else {})),
            )

        if mode == "disabled":
            return init(mode, run_id)
        if mode == "online" and wbauth.authenticate_session(host=user.base_url, source="lsm", prompt=False):
            if not _answers(user.base_url):
                log.warning(f"W&B cannot be reached at {user.base_url}, so this run is logged offline.")
            else:
                try:
                    run = init("online", run_id)
                except wandb.Error as error:
                    log.warning(f"W&B refused this run, so it is logged offline: {error}")
                    # The client's service holds on to the id of a start that failed.
                    run_id += "-offline"
                else:
                    log.info(f"W&B: {run.url}")
                    return run
        run = init("offline", run_id)
        self.parting = f"W&B was offline. To upload this run: {self._sync_command('offline-run')}"
        return run


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True
