"""Pictures of the contrast."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lsm.plotting import literal, name_ticks, new_figure

MOST_POINTS, MOST_COLOURS, MOST_FEATURES = 5000, 20, 20


def embedding(own: NDArray, shared: NDArray, labels: pd.Series | None) -> Figure:
    """Draw the first two factors of each kind, for the target's rows."""
    figure, panels = new_figure(2)
    shown = np.linspace(0, len(own) - 1, min(len(own), MOST_POINTS)).astype(int)
    marks = np.full(len(shown), "") if labels is None else labels.to_numpy()[shown]
    for axes, points, letter, title in zip(panels, (own, shared), "tz", ("Target only", "Shared"), strict=True):
        across, up = points[shown, 0], points[shown, 1] if points.shape[1] > 1 else shown
        for index, mark in enumerate(pd.unique(marks)):
            style = f"{'o^'[index // 10]}C{index % 10}"
            axes.plot(across[marks == mark], up[marks == mark], style, markersize=3, alpha=0.7, label=literal(mark))
        axes.set(title=title, xlabel=f"{letter}1", ylabel=f"{letter}2" if points.shape[1] > 1 else "row")
    if labels is not None:
        figure.legend(handles=panels[0].lines, title=literal(labels.name), loc="outside right upper", frameon=False)
    return figure


def top_features(names: Sequence[str], importance: NDArray) -> Figure:
    top = np.argsort(-importance, kind="stable")[:MOST_FEATURES][::-1]
    figure, (axes,) = new_figure(width=6, height=1 + 0.17 * len(top))
    axes.barh(range(len(top)), importance[top])
    name_ticks(axes.yaxis, [names[index] for index in top])
    axes.set_xlabel("target-only spread, as a share of the feature's scale")
    return figure
