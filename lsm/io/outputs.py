"""Writing results."""

import csv
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from lsm.io.delimited import NUMBER
from lsm.io.files import replacing

# By file name: a DataFrame (.csv), a dict of arrays (.npz), an image (.png) or a list of them (.gif).
Files = dict[str, Any]

FRAME_MILLISECONDS = 100
WRITTEN_VALUES = 1_000_000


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
    """Write a CSV. Its last columns of floats go through orjson, which is several times as fast as pandas."""
    dtypes = frame.dtypes.tolist()
    floats = sum(1 for _ in itertools.takewhile(lambda dtype: dtype == dtypes[-1] and dtype.kind == "f", dtypes[::-1]))
    first_float, step = len(dtypes) - floats, max(1, WRITTEN_VALUES // len(dtypes))
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(_lines([map(as_text, frame.columns)])[0] + "\n")
        for start in range(0, len(frame), step):
            rows, parts = frame.iloc[start : start + step], []
            if first_float:
                parts.append(_lines(zip(*(_cells(rows.iloc[:, index]) for index in range(first_float)), strict=True)))
            if floats:
                values = np.ascontiguousarray(rows.iloc[:, first_float:].to_numpy())
                text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY).decode()
                parts.append(text[2:-2].replace("null", "").split("],["))
            file.write("\n".join(map(",".join, zip(*parts, strict=True))) + "\n")


def _cells(column: pd.Series) -> list[str]:
    index, distinct = pd.factorize(column)
    # A gap has the index -1.
    return np.array([*(as_text(str(cell)) for cell in distinct.to_numpy()), ""], dtype=object)[index].tolist()


def _lines(rows: Iterable[Iterable[Any]]) -> list[str]:
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lambda line: lines.append(line.removesuffix("\r\n")))).writerows(rows)
    return lines


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a name such as '=A1' as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not NUMBER.fullmatch(cell) else cell


def file_stem(text: str) -> str:
    """Make a user's name safe within a file name, keeping letters of any script."""
    return re.sub(r"[^\w.+-]+", "_", text).strip(".")[:60]


def numbered_columns(values: NDArray, letter: str) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"{letter}{number + 1}" for number in range(values.shape[1])], copy=False)
