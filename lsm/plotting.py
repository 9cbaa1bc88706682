"""What all pictures share. Figures are made without pyplot, so a caller's plots are left alone."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

MOST_TICKS = 32


class ShownFigure(Figure):
    """A notebook draws a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def new_figure(columns: int = 1, width: float = 4.6, height: float = 3.7) -> tuple[Figure, list[Axes]]:
    figure = ShownFigure(figsize=(width * columns, height), dpi=100, layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: Any, longest: int = 28) -> str:
    """Keep matplotlib from reading a user's name as mathematics, or hiding it from a legend."""
    text = str(text)
    text = text if len(text) <= longest else text[: longest - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def name_ticks(axis: Any, names: Sequence[Any], **style: Any) -> None:
    positions = range(0, len(names), -(-len(names) // MOST_TICKS))
    axis.set_ticks(positions, [literal(names[position], 16) for position in positions], fontsize=7, **style)


def named_matrix(axes: Axes, matrix: NDArray, names: Sequence[Any], title: str, **style: Any) -> None:
    axes.figure.colorbar(axes.imshow(matrix, interpolation="nearest", **style), ax=axes, shrink=0.8)
    axes.set_title(title)
    name_ticks(axes.xaxis, names, rotation=90 if max(len(str(name)) for name in names) > 2 else 0)
    name_ticks(axes.yaxis, names)


def image_grid(rows: dict[str, NDArray], columns: Sequence[str] = ()) -> Figure:
    """Draw labelled rows of images, each (count, height, width[, channels]) with values in [0, 1]."""
    count, height, width = next(iter(rows.values())).shape[:3]
    strips = [np.concatenate(list(images), axis=1) for images in rows.values()]
    mosaic = np.nan_to_num(np.concatenate(strips)).clip(0, 1)
    if mosaic.ndim == 3 and mosaic.shape[2] != 3:
        mosaic = mosaic.mean(axis=2)
    figure, (axes,) = new_figure(width=1.8 + 0.75 * count, height=0.7 + 0.75 * len(rows) * min(height / width, 3))
    axes.imshow(mosaic, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_yticks((np.arange(len(rows)) + 0.5) * height, list(rows))
    axes.set_xticks((np.arange(len(columns)) + 0.5) * width, columns, fontsize=7)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
