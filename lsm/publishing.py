"""What a run leaves for its user once training has stopped: results, figures, the report, and their copy in W&B."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from lsm import report
from lsm.fitted import Fitted, Picture
from lsm.io.files import replacing
from lsm.io.outputs import Files, write_files
from lsm.training.data import Data
from lsm.training.run_folder import RunFolder
from lsm.training.tracking import WandbTracker

log = logging.getLogger(__name__)


def publish(fitted: Fitted, data: Data, progress: dict[str, Any], folder: RunFolder, tracker: WandbTracker) -> None:
    files = fitted.results(data)
    write_files(files, folder.results)
    with replacing(folder.figures) as partial:
        partial.write_text(json.dumps(fitted.metrics, indent=2) + "\n")

    pictures = [*fitted.pictures(data, files), report.training_picture(folder.history, fitted.task)]
    findings = [*fitted.verdict(fitted.metrics), report.completion(progress, fitted.task.planned_epochs())]
    paths = report.write(folder, fitted, data, findings, pictures, files)
    everything = tracker.options.log_samples
    tracker.log_results(
        _summary(fitted, progress), _shared_pictures(pictures, paths, everything), _tables(fitted, files, everything)
    )
    log.info("\n".join(finding.text for finding in findings))


def _summary(fitted: Fitted, progress: dict[str, Any]) -> dict[str, float]:
    summary = {f"test/{name}": value for name, value in fitted.metrics.items()}
    if progress["best_epoch"] >= 0:
        summary |= {f"best/{fitted.task.monitor}": progress["best_score"], "best/epoch": progress["best_epoch"]}
    return summary


def _shared_pictures(pictures: list[Picture], paths: dict[str, Path], everything: bool) -> dict[str, Path]:
    return {picture.name: paths[picture.name] for picture in pictures if everything or not picture.private}


def _tables(fitted: Fitted, files: Files, everything: bool) -> dict[str, pd.DataFrame]:
    return {"figures": pd.DataFrame(fitted.explained_figures(), columns=["name", "value", "meaning"])} | {
        Path(name).stem: table
        for name, table in files.items()
        if isinstance(table, pd.DataFrame) and (everything or name in fitted.summary_tables)
    }
