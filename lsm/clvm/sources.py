"""A target or a background, from a table or an array."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from lsm.errors import InputError, listing
from lsm.io.arrays import check_numbers, read_array
from lsm.io.files import existing, is_path, label
from lsm.io.images import read_folder
from lsm.io.matrices import is_matrix, read_matrix
from lsm.io.tables import INDEX, Table, TableFormat, is_table, read_table

NOT_A_MEASUREMENT = "If it is not a measurement, name it in --data.id_column or --data.label_columns."
SAME_FEATURES = "The target and the background, and any new data, need the same features. Add it."
# A column this long that goes up by one a row is a row number.
COUNTER_ROWS = 10
# What names the rows of a sparse matrix, and of a folder of images.
ROW_NAMES = ("barcode", "path")


class Columns(NamedTuple):
    id: str | None
    labels: list[str]
    group: str | None
    set: str | None = None
    layer: str | None = None

    def carried(self) -> list[str]:
        return list(dict.fromkeys(name for name in (self.id, *self.labels, self.group, self.set) if name))


@dataclasses.dataclass
class RowSet:
    name: str
    values: Any  # (rows, features), in the data's units, with NaN for gaps
    shape: tuple[int, ...]  # Of one row.
    features: list[str] | None  # None for an array, whose columns have only a position.
    carried: pd.DataFrame  # Ids and labels, as text.
    groups: NDArray | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    def dense(self, rows: Any) -> NDArray[np.float64]:
        """Return a copy of some rows."""
        part = self.values[rows]
        return np.array(part.toarray() if sparse.issparse(part) else part, dtype=np.float64)

    def identity(self) -> list[Any]:
        values = self.values
        return [values.data, values.indices, values.indptr] if sparse.issparse(values) else [values]

    def take(self, rows: NDArray, name: str) -> "RowSet":
        carried, groups = self.carried[rows].reset_index(drop=True), self.groups
        return RowSet(
            name,
            self.values[np.flatnonzero(rows)],
            self.shape,
            self.features,
            carried,
            None if groups is None else groups[rows],
        )


def read_set(
    source: Any,
    option: str,
    layout: TableFormat,
    columns: Columns,
    features: list[str] | None,
    strict: bool,
    annotations: Any = None,
) -> RowSet:
    """Read the `features`, in that order, or else all there are. If `strict`, every named column must exist."""
    if not is_table(source):
        rows, labels = _from_matrix(source, option, columns.layer, features)
        if annotations is not None or len(labels.columns):
            table = read_table(
                labels if annotations is None else annotations, "--data.annotations", layout, columns.carried()
            )
            table.name = rows.name if annotations is None else table.name
            _check_annotations(table, rows, labels)
            _carry(table, rows, columns, strict)
            for key in ROW_NAMES:
                if key in labels and key not in rows.carried:
                    rows.carried.insert(0, key, labels[key])
        elif strict and (named := columns.carried()):
            raise InputError(f"{rows.name} has no column {named[0]!r}. Give a table, or add --data.annotations.")
        return rows
    if annotations is not None:
        raise InputError("--data.annotations goes with an array or a matrix. Put the columns in the table itself.")
    table = read_table(source, option, layout, columns.carried())
    rows = RowSet(table.name, None, (), None, pd.DataFrame())
    taken = _carry(table, rows, columns, strict)
    if features is None:
        chosen = features = [column for column in table.columns if column not in taken]
    else:
        chosen = [table.require(name, SAME_FEATURES) for name in features]
    if not chosen:
        raise InputError(f"{table.name} has no columns of measurements. Add them.")
    try:
        rows.values, rows.shape, rows.features = table.numbers(chosen, NOT_A_MEASUREMENT), (len(chosen),), features
    except InputError as error:
        worded = [column for column in chosen[:1000] if not (table.is_numeric(column) or table.mostly_numbers(column))]
        raise InputError(f"{error}" + f" All these hold text: {listing(worded)}." * (len(worded) > 1)) from None
    if strict:
        _refuse_counters(table, chosen, rows.values)
    return rows


def _carry(table: Table, rows: RowSet, columns: Columns, strict: bool) -> set[str]:
    """Give `rows` the table's ids, labels and groups, and return the columns that those are in."""
    find = (lambda name: table.require(name, "Correct the option that names it.")) if strict else table.find
    found = {name: column for name in columns.carried() if (column := find(name))}
    carried = ({INDEX: INDEX} if INDEX in table.columns else {}) | found
    rows.groups = table.keys(found[columns.group]) if columns.group in found else None
    rows.carried = pd.DataFrame({name: table.text(column) for name, column in carried.items()}, index=range(len(table)))
    return set(carried.values())


def _from_matrix(
    source: Any, option: str, layer: str | None, features: list[str] | None
) -> tuple[RowSet, pd.DataFrame]:
    name = label(source, option)
    if is_path(source) and (path := existing(source)).is_dir():
        images, paths = read_folder(path)
        return from_array(images, name), pd.DataFrame({"path": paths})
    if not is_matrix(source):
        return from_array(read_array(source, option), name), pd.DataFrame()
    values, names, labels = read_matrix(source, option, layer)
    check_numbers(values.data, f"{name}, among its stored values,")
    if names and features and names != features:
        order = pd.Index(names).get_indexer(features)
        if (order < 0).any():
            raise InputError(f"{name} has no feature {features[order.argmin()]!r}. {SAME_FEATURES}")
        values, names = values[:, order], features
    return RowSet(name, values, values.shape[1:], names, pd.DataFrame(index=range(values.shape[0]))), labels


def _check_annotations(table: Table, rows: RowSet, labels: pd.DataFrame) -> None:
    if len(table) != len(rows):
        raise InputError(f"{table.name} has {len(table):,} rows, but {rows.name} has {len(rows):,}. Give one for each.")
    for key in ROW_NAMES:
        column = table.find(key) if key in labels else None
        if column and (differs := table.text(column) != labels[key].to_numpy(str)).any():
            raise InputError(f"{table.place(differs.argmax(), column)} is not that of {rows.name}. Sort it to match.")


def from_array(array: NDArray, name: str) -> RowSet:
    if not 2 <= array.ndim <= 4:
        raise InputError(
            f"{name} has shape {array.shape}. Reshape it to (rows, features), or for images to "
            "(rows, height, width) or (rows, height, width, channels)."
        )
    check_numbers(array, name)
    return RowSet(name, array.reshape(len(array), -1), array.shape[1:], None, pd.DataFrame(index=range(len(array))))


def divide(
    rows: RowSet, column: str, target: list[str] | None, background: list[str], strict: bool
) -> tuple[RowSet, RowSet, int]:
    """Cut one table into target and background by a column. Also return how many rows are in neither."""
    marks = rows.carried[column].to_numpy()
    for value in (*(target or ()), *background):
        if strict and value not in marks:
            raise InputError(
                f"{rows.name}: no row has {value!r} in column {column!r}. It holds: {listing(pd.unique(marks))}. "
                "Name the sets with --data.background_values and --data.target_values."
            )
    if both := set(target or ()) & set(background):
        raise InputError(f"{both.pop()!r} is in both --data.target_values and --data.background_values. Choose one.")
    in_background = np.isin(marks, background)
    in_target = ~in_background & (marks != "") if target is None else np.isin(marks, target)
    return (
        rows.take(in_target, f"{rows.name} (target)"),
        rows.take(in_background, f"{rows.name} (background)"),
        int((~in_target & ~in_background).sum()),
    )


def _refuse_counters(table: Table, columns: list[str], values: NDArray) -> None:
    if len(values) >= COUNTER_ROWS and (counts := (np.diff(values[:1000], axis=0) == 1).all(axis=0)).any():
        raise InputError(f"{table.name}: column {columns[counts.argmax()]!r} only counts the rows. {NOT_A_MEASUREMENT}")
