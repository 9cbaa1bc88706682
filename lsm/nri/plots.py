"""Pictures of edges and forecasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lsm.plotting import literal, named_matrix, new_figure

MOST_NAMED, MOST_ARROWS = 32, 80


def edge_matrix(probability: NDArray, names: Sequence[str], truth: NDArray | None) -> Figure:
    """probability: (sender, receiver, types)."""
    types = range(1, min(probability.shape[-1], 4))
    figure, panels = new_figure(len(types) + (truth is not None))
    for axes, kind in zip(panels, types, strict=False):
        named_matrix(axes, probability[..., kind], names, f"Probability of type {kind}", vmin=0, vmax=1, cmap="Blues")
    if truth is not None:
        named_matrix(panels[-1], truth, names, "True type (numbering may differ)", vmin=0, cmap="Greys")
    for axes in panels:
        axes.set(xlabel="receiver", ylabel="sender")
    return figure


def graph_over_tracks(tracks: NDArray, probability: NDArray, names: Sequence[str], axis_names: Sequence[str]) -> Figure:
    """tracks: (frames, objects, 2). The arrows join the places where the objects were last seen."""
    figure, (axes,) = new_figure(width=6, height=5)
    _draw_tracks(axes, tracks, axis_names, alpha=0.6)
    last = len(tracks) - 1 - np.isfinite(tracks[::-1]).all(-1).argmax(axis=0)
    ends = tracks[last, np.arange(tracks.shape[1])]
    axes.scatter(ends[:, 0], ends[:, 1], c=[f"C{index % 10}" for index in range(len(ends))], zorder=3)
    if len(names) <= MOST_NAMED:
        for name, end in zip(names, ends, strict=True):
            axes.annotate(literal(name), tuple(end), xytext=(4, 4), textcoords="offset points", fontsize=8)
    kind, confidence = probability.argmax(-1), probability.max(-1)
    pairs = np.argwhere(kind > 0)
    for sender, receiver in pairs[np.argsort(-confidence[kind > 0], kind="stable")[:MOST_ARROWS]]:
        colour = "krbgm"[(kind[sender, receiver] - 1) % 5]
        style = {"arrowstyle": "-|>", "color": colour, "alpha": 0.5, "shrinkA": 4, "shrinkB": 4}
        axes.annotate("", tuple(ends[receiver]), tuple(ends[sender]), arrowprops=style)
    return figure


def forecast_against_truth(truth: NDArray, forecast: NDArray, axis_names: Sequence[str]) -> Figure:
    """truth: (frames, objects, 2), whose last frames `forecast` covers."""
    figure, (axes,) = new_figure(width=6, height=5)
    start = len(truth) - len(forecast)
    _draw_tracks(axes, truth[max(0, start - 2 * len(forecast)) : start], axis_names, alpha=0.25)
    _draw_tracks(axes, truth[start - 1 :], axis_names, linewidth=2.5, alpha=0.6)
    axes.plot(forecast[..., 0], forecast[..., 1], "k:", linewidth=1.3)
    axes.plot([], [], "C0", alpha=0.25, label="past")
    axes.plot([], [], "C0", linewidth=2.5, label="truth")
    axes.plot([], [], "k:", label="forecast")
    axes.legend(frameon=False)
    return figure


def _draw_tracks(axes: Axes, tracks: NDArray, axis_names: Sequence[str], **style: Any) -> None:
    axes.set_prop_cycle(None)
    axes.plot(tracks[..., 0], tracks[..., 1], **style)
    axes.set(xlabel=literal(axis_names[0]), ylabel=literal(axis_names[1]))
