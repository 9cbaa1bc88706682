"""Pictures of predictions, and of what the prior has learned."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lsm.plotting import literal, name_ticks, named_matrix, new_figure


def errors(by_method: dict[str, float]) -> Figure:
    figure, (axes,) = new_figure(width=6, height=1 + 0.4 * len(by_method))
    bars = axes.barh(list(by_method), list(by_method.values()), color=["C0"] + ["0.7"] * (len(by_method) - 1))
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="mean squared error on held-out samples", xmargin=0.15)
    return figure


def correlations(sides: dict[str, tuple[NDArray, list[str]]]) -> Figure:
    """Draw the correlation that each side's factors, (count, rank), imply."""
    figure, panels = new_figure(len(sides), width=5, height=4.3)
    for axes, (title, (factors, names)) in zip(panels, sides.items(), strict=True):
        unit = factors / np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)
        named_matrix(axes, unit @ unit.T, names, title, vmin=-1, vmax=1, cmap="RdBu_r")
    return figure


def vectors(
    truth: NDArray, mean: NDArray, margin: NDArray, titles: Sequence[str], features: Sequence[str] | None
) -> Figure:
    figure, panels = new_figure(len(truth), width=3.2, height=3)
    for axes, actual, predicted, width, title in zip(panels, truth, mean, margin, titles, strict=True):
        axes.errorbar(range(len(actual)), predicted, width, fmt=".", linewidth=1, label="predicted")
        axes.plot(actual, "kx", markersize=4, label="truth")
        axes.set_title(literal(title), fontsize=9)
        if features:
            name_ticks(axes.xaxis, features, rotation=90)
    panels[0].legend(frameon=False, fontsize=8)
    return figure
