"""`report.html`: one self-contained page that says whether the fit worked."""

import base64
import io
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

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
    sources = [_save(picture.figure, paths[picture.name]) for picture in pictures]
    table_name, table = next(item for item in files.items() if isinstance(item[1], pd.DataFrame))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lsm"), autoescape=True)
    environment.filters["cell"] = lambda value: f"{value:.4g}" if isinstance(value, float) else value
    page = environment.get_template("report.html").render(
        title=fitted.title,
        run=folder.path.resolve().name,
        findings=findings,
        description=data.describe(),
        figures=fitted.explained_figures(),
        pictures=[(picture.caption, source) for picture, source in zip(pictures, sources, strict=True)],
        table_name=table_name,
        table=table.iloc[:SHOWN_ROWS, :SHOWN_COLUMNS],
        table_shape=table.shape,
        files=list(files),
        command=f"python -m lsm.fit --config {shlex.quote(str(folder.config))}",
    )
    with replacing(folder.report) as partial:
        partial.write_text(page, encoding="utf-8")
    return paths


def _save(figure: Figure, path: Path) -> str:
    """Write a PNG, and return the picture as a data URL."""
    with replacing(path) as partial, warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        figure.savefig(partial, pil_kwargs={"compress_level": 3})
        kind, content = "png", partial.read_bytes()
        if any("missing from font" in str(complaint.message) for complaint in complaints):
            # Matplotlib's font lacks scripts such as Japanese. In an SVG the browser draws the text.
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                figure.savefig(buffer := io.BytesIO(), format="svg")
            kind, content = "svg+xml", buffer.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
