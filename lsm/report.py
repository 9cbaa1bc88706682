"""`report.html`: one self-contained page that says whether the fit worked."""

import base64
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from lsm.fitted import Finding, Fitted, Picture
from lsm.io.files import replacing
from lsm.io.outputs import Files
from lsm.plotting import new_figure
from lsm.training.data import Data
from lsm.training.run_folder import RunFolder
from lsm.training.task import Task

SHOWN_ROWS, SHOWN_COLUMNS = 15, 10


def completion(progress: dict[str, Any], planned_epochs: int) -> Finding:
    if progress["finished"]:
        return Finding(True, f"Training ran to its end, after {progress['epoch']:,} epochs.")
    return Finding(
        False,
        f"Training was stopped after {progress['epoch']:,} of up to {planned_epochs:,} epochs, so the "
        "results may be poor. Resume the run to finish it.",
    )


def training_picture(history_path: Path, task: Task) -> Picture:
    history = pd.read_csv(history_path)
    names = [name for name in task.headline if name in history]
    # Stages may have losses of quite different sizes, so each gets its own panels.
    curves = [
        (name, stage, rows)
        for name in names
        for stage, rows in history.dropna(subset=name).groupby("stage", sort=False)
    ]
    figure, panels = new_figure(max(1, len(curves)), width=min(3.4, 12 / max(1, len(curves))), height=2.5)
    for axes, (name, stage, rows) in zip(panels, curves, strict=False):
        axes.plot(rows["step"], rows[name], ".-", markersize=3, linewidth=1)
        axes.set_title(f"{name}\n{stage}", fontsize=9)
        axes.set_xlabel("step")
        axes.tick_params(labelsize=8)
    return Picture("training", "The course of training, by stage.", figure)


def write(
    folder: RunFolder,
    fitted: Fitted,
    data: Data,
    findings: Sequence[Finding],
    pictures: Sequence[Picture],
    files: Files,
) -> dict[str, Path]:
    """Write the page and its pictures, and return each picture's path by name."""
    paths = {picture.name: folder.plots / f"{picture.name}.png" for picture in pictures}
    for picture in pictures:
        with replacing(paths[picture.name]) as partial, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            picture.figure.savefig(partial)
    table_name, table = next(item for item in files.items() if isinstance(item[1], pd.DataFrame))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lsm"), autoescape=True)
    environment.filters["cell"] = lambda value: f"{value:.4g}" if isinstance(value, float) else value
    page = environment.get_template("report.html").render(
        title=fitted.title,
        run=folder.path.resolve().name,
        findings=findings,
        description=data.describe(),
        figures=[(name, value, fitted.meanings.get(name, "")) for name, value in fitted.metrics.items()],
        pictures=[(item.caption, base64.b64encode(paths[item.name].read_bytes()).decode()) for item in pictures],
        table_name=table_name,
        table=table.iloc[:SHOWN_ROWS, :SHOWN_COLUMNS],
        table_shape=table.shape,
        files=list(files),
        command=f"python -m lsm.fit --config {shlex.quote(str(folder.config))}",
    )
    with replacing(folder.report) as partial:
        partial.write_text(page, encoding="utf-8")
    return paths
