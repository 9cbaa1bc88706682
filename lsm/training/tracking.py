"""Weights & Biases, on a thread of its own, so that a slow or absent service never holds up training."""

import dataclasses
import logging
import queue
import shlex
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

log = logging.getLogger(__name__)

CONNECT_SECONDS = 15
FINISH_SECONDS = 60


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


class WandbTracker(Logger):
    """One W&B run a fit. Only the first process may call `start`; elsewhere this does nothing."""

    name = "wandb"
    version = 0

    def __init__(self, options: WandbOptions) -> None:
        super().__init__()
        self.options = options
        self.location = ""  # How to see the run, once it has started.
        self._jobs: queue.SimpleQueue[Callable[[Any], Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        if self.options.mode != "disabled":
            self._thread = threading.Thread(target=self._serve, args=(run_id, folder, config), daemon=True)
            self._thread.start()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # W&B drops a row whose own step is not new, as after a resume, so ours is an ordinary column.
        row = {"trainer/global_step": step, **metrics}
        self._submit(lambda run: run.log(row))

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`start` sends the whole config."""

    def log_results(self, summary: Mapping[str, Any], pictures: Mapping[str, Path]) -> None:
        def send(run: Any) -> None:
            import wandb

            run.log({f"plots/{name}": wandb.Image(str(path)) for name, path in pictures.items()})
            run.summary.update(dict(summary))

        self._submit(send)

    def close(self, exit_code: int) -> None:
        if self._thread is None:
            return
        self._submit(lambda run: run.finish(exit_code))
        self._jobs.put(None)
        self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            log.warning("W&B has not finished uploading. metrics.csv has every value.")
        elif self.location:
            log.info(self.location)

    def _submit(self, job: Callable[[Any], Any]) -> None:
        if self._thread is not None:
            self._jobs.put(job)

    def _serve(self, run_id: str, folder: Path, config: dict[str, Any]) -> None:
        try:
            run = self._open(run_id, folder, config)
            run.define_metric("*", step_metric="trainer/global_step")
            while (job := self._jobs.get()) is not None:
                job(run)
        except Exception as error:
            log.warning(f"W&B failed ({error}). Training goes on, and metrics.csv has every value.")

    def _open(self, run_id: str, folder: Path, config: dict[str, Any]) -> Any:
        import wandb
        from wandb.sdk.lib import wbauth

        # Their code and command line stay with the user, and the terminal stays with the progress bar.
        private: dict[str, Any] = {"console": "off", "silent": True, "disable_git": True, "save_code": False}
        user = wandb.setup().settings
        mode = user.mode if self.options.mode == "auto" else self.options.mode

        def init(mode: Any, run_id: str) -> Any:
            return wandb.init(
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=folder.absolute(),  # The client's service may have been started in another directory.
                project=self.options.project or user.project or "lsm",
                entity=self.options.entity,
                name=self.options.name or user.run_name or folder.resolve().name,
                config=config,
                reinit="create_new",
                settings=wandb.Settings(
                    init_timeout=CONNECT_SECONDS, x_disable_meta=True, x_save_requirements=False, **private
                ),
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
        offline_runs = f"{shlex.quote(str(folder / 'wandb'))}/offline-run-*"
        self.location = f"W&B was offline. To upload this run: wandb sync {offline_runs}"
        return run


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True
