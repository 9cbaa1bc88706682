"""Writing results."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from lsm.io.delimited import NUMBER
from lsm.io.files import replacing

# By file name: a DataFrame (.csv), a dict of arrays (.npz), an image (.png) or a list of them (.gif).
Files = dict[str, Any]

FRAME_MILLISECONDS = 100


def write_files(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        # Results can be made again from a checkpoint, and there may be thousands.
        with replacing(folder / name, durable=False) as partial:
            _write(content, partial)


def _write(content: Any, path: Path) -> None:
    if isinstance(content, pd.DataFrame):
        write_table(content, path)
    elif isinstance(content, Image.Image):
        content.save(path)
    elif isinstance(content, list):
        content[0].save(path, save_all=True, append_images=content[1:], duration=FRAME_MILLISECONDS, loop=0)
    else:
        np.savez(path, **content)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    frame = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = frame.iloc[:, position]
            frame.isetitem(position, cells.map({cell: as_text(cell) for cell in cells.unique()}))
    frame.columns = frame.columns.map(as_text)
    frame.to_csv(path, index=False, encoding="utf-8")


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a name such as '=A1' as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not NUMBER.fullmatch(cell) else cell


def file_stem(text: str) -> str:
    """Make a user's name safe within a file name, keeping letters of any script."""
    return re.sub(r"[^\w.+-]+", "_", text).strip(".")[:60]


def numbered_columns(values: NDArray, letter: str) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"{letter}{number + 1}" for number in range(values.shape[1])])
