"""A target or a background, from a table or an array."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lsm.errors import InputError, listing
from lsm.io.arrays import check_numbers, read_array
from lsm.io.files import label
from lsm.io.tables import INDEX, Table, TableFormat, is_table, read_table

NOT_A_MEASUREMENT = "If it is not a measurement, name it in --data.id_column or --data.label_columns."
# A column this long that goes up by one a row is a row number.
COUNTER_ROWS = 10


class Columns(NamedTuple):
    id: str | None
    labels: list[str]
    group: str | None
    set: str | None = None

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

    def take(self, rows: NDArray, name: str) -> "RowSet":
        carried, groups = self.carried[rows].reset_index(drop=True), self.groups
        return RowSet(
            name, self.values[rows], self.shape, self.features, carried, None if groups is None else groups[rows]
        )


def read_set(
    source: Any, option: str, layout: TableFormat, columns: Columns, features: list[str] | None, strict: bool
) -> RowSet:
    """Read the `features`, in that order, or else all there are. If `strict`, every named column must exist."""
    if not is_table(source):
        if strict and (named := columns.carried()):
            raise InputError(f"{label(source, option)} is an array, so it has no column {named[0]!r}. Give a table.")
        return from_array(read_array(source, option), label(source, option))
    table = read_table(source, option, layout, columns.carried())
    required = columns.carried() if strict else []
    found = {name: table.require(name, "Correct the option that names it.") for name in required}
    found |= {name: column for name in columns.carried() if (column := table.find(name))}
    carried = ({INDEX: INDEX} if INDEX in table.columns else {}) | found
    others = [column for column in table.columns if column not in set(carried.values())]
    if features is None:
        chosen = features = others
    else:
        fix = "The target and the background, and any new data, need the same features. Add it."
        chosen = [table.require(name, fix) for name in features]
    if not chosen:
        raise InputError(f"{table.name} has no columns of measurements. Add them.")
    values = table.numbers(chosen, NOT_A_MEASUREMENT)
    if strict:
        _refuse_counters(table, chosen, values)
    groups = table.keys(found[columns.group]) if columns.group in found else None
    frame = pd.DataFrame({name: table.text(column) for name, column in carried.items()}, index=range(len(table)))
    return RowSet(table.name, values, (len(chosen),), features, frame, groups)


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
                f"{rows.name}: no row has {value!r} in column {column!r}. It holds: {listing(pd.unique(marks))}."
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
