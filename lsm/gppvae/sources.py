"""Samples with their objects and views, from arrays, tables or folders of images."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lsm.errors import InputError, listing
from lsm.io.arrays import check_numbers, read_array, read_arrays, require_array
from lsm.io.files import existing, is_path, label
from lsm.io.images import match_files, read_images
from lsm.io.tables import INDEX, Table, TableFormat, is_table, loose, read_table

SAMPLE_SHAPES = "(N, values), (N, height, width) or (N, height, width, channels)"


class Columns(NamedTuple):
    object: str
    views: list[str] | None
    group: str | None
    id: str | None
    features: list[str] | None


@dataclasses.dataclass
class Observations:
    """`table` holds a row a sample, with the columns that say what it shows."""

    table: Table
    object_column: str
    view_columns: list[str]
    id_column: str | None
    group_column: str | None
    samples: NDArray | None = None
    feature_names: list[str] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def ids(self) -> NDArray:
        return np.arange(len(self.table)) if self.id_column is None else self.table.text(self.id_column)


def read_pairs(source: Any, option: str, layout: TableFormat, columns: Columns) -> Observations:
    """Read a table's objects and views, but not its samples."""
    text = [columns.object, columns.group, columns.id, "id", "path", "view", *(columns.views or ())]
    table = read_table(source, option, layout, text)
    object_column = table.require(columns.object, "Name the column of objects with --data.object_column.")
    views = columns.views or [name for name in table.columns if loose(name).rstrip("0123456789") == "view"] or ["view"]
    view_columns = [table.require(name, "Name the columns of views with --data.view_columns.") for name in views]
    if columns.id and option == "--data.path":
        id_column: str | None = table.require(columns.id, "Correct --data.id_column.")
    else:
        id_column = next(filter(None, map(table.find, [columns.id or "id", "path", INDEX])), None)
    group_column = columns.group and table.require(columns.group, "Correct --data.group_column.")
    return Observations(table, object_column, view_columns, id_column, group_column)


def read_samples(
    source: Any, option: str, layout: TableFormat, columns: Columns, pattern: str | None, beside: Any = None
) -> Observations:
    """`beside` is an array of samples with a row for each of a table's."""
    name = label(source, option)
    if is_path(source) and existing(source).is_dir():
        found = _from_folder(existing(source), option, columns, pattern)
    elif is_table(source):
        found = read_pairs(source, option, layout, columns)
        _add_table_samples(found, source, columns, beside)
    else:
        found = _from_arrays(source, option, columns)
    assert found.samples is not None
    if not 2 <= found.samples.ndim <= 4:
        raise InputError(f"{name}: the samples have shape {found.samples.shape}. Reshape them to {SAMPLE_SHAPES}.")
    if found.samples.ndim == 4 and found.samples.shape[1] <= 4 < found.samples.shape[3]:
        raise InputError(
            f"{name}: the samples have shape {found.samples.shape}, with the channels first. "
            "Put them last, with samples.transpose(0, 2, 3, 1)."
        )
    check_numbers(found.samples, f"{name}: the array of samples")
    return found


def _labelled(frame: pd.DataFrame, name: str, option: str, columns: Columns, row_word: str) -> Observations:
    try:
        found = read_pairs(frame, option, TableFormat(), columns)
    except InputError as error:
        raise InputError(str(error).replace(label(frame, option), name)) from error
    found.table.name, found.table.row_word = name, row_word
    return found


def _from_folder(folder: Path, option: str, columns: Columns, pattern: str | None) -> Observations:
    if pattern is None:
        raise InputError(
            f"{folder} is a folder. Say how its files are named, as in --data.pattern 'obj{{object}}__{{view}}.png'."
        )
    paths, fields, unmatched = match_files(folder, pattern)
    frame = pd.DataFrame(fields).assign(path=[path.relative_to(folder).as_posix() for path in paths])
    found = _labelled(frame, f"--data.pattern {pattern!r} in {folder}", option, columns, "file")
    found.table.name, found.table.frame.index = str(folder), pd.Index(frame["path"].to_numpy())
    found.samples = read_images(paths)
    found.notes = [f"{unmatched:,} files do not fit the pattern and are left out."] * bool(unmatched)
    return found


def _from_arrays(source: Any, option: str, columns: Columns) -> Observations:
    name = label(source, option)
    arrays = read_arrays(source, option, "samples")
    samples = require_array(arrays, "samples", name, SAMPLE_SHAPES)
    count = len(np.atleast_1d(samples))
    frame: dict[str, NDArray] = {}
    for key in filter(None, ["object", "view", columns.group, columns.id]):
        values = require_array(arrays, key, name, f"({count},)")
        if values.shape[:1] != (count,) or values.ndim > (2 if key == "view" else 1):
            raise InputError(f"{name}: {key!r} has shape {values.shape}, but there are {count} samples. Give one each.")
        values = values.astype(str) if values.dtype.kind == "S" else values
        if values.ndim == 2 and values.shape[1] > 1:
            frame |= {f"view{number}": column for number, column in enumerate(values.T, start=1)}
        else:
            frame[key] = values.reshape(count)
    found = _labelled(pd.DataFrame(frame), name, option, columns._replace(object="object", views=None), "index")
    found.table.frame.index -= 1
    found.samples = samples
    return found


def _add_table_samples(found: Observations, source: Any, columns: Columns, beside: Any) -> None:
    table = found.table
    keys = {found.object_column, *found.view_columns, found.id_column, found.group_column, INDEX}
    others = [column for column in table.columns if column not in keys]
    if beside is not None:
        found.samples = read_array(beside, "--data.samples")
        if found.samples.shape[:1] != (len(table),):
            raise InputError(
                f"{label(beside, '--data.samples')} has shape {found.samples.shape}, but {table.name} has "
                f"{len(table)} rows. Give one sample a row."
            )
    elif columns.features is None and (path_column := table.find("path")):
        folder = Path(source).parent if is_path(source) else Path()
        found.samples = read_images([folder / path.replace("\\", "/") for path in table.keys(path_column)])
        others = [column for column in others if column != path_column]
    else:
        names = [table.require(name, "Correct --data.feature_columns.") for name in columns.features or others]
        if not names:
            raise InputError(
                f"{table.name} has no samples. Add a 'path' column or measurements, or give --data.samples."
            )
        found.samples = table.numbers(names, "Correct it, or list the measurements in --data.feature_columns.")
        found.feature_names = names
        others = [column for column in others if column not in names]
    found.notes = [f"Columns left out: {listing(others)}."] * bool(others)
