"""Objects and views: their names, and the observed features that a kernel sees."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lsm.errors import InputError, suggest
from lsm.io.tables import INDEX, Table, TableFormat, read_table

# What a model keeps of one side, as plain data:
#   names     those seen at the fit; absent for numeric views, which need none
#   observed  None if the features are learned; else the columns' names, periods, means and spreads
#   table     the features of `names`, where they came from a table of their own
SideSchema = dict[str, Any]


class Side(NamedTuple):
    """The distinct objects, or views, of some data. Those of the fit come first, in their order."""

    names: NDArray  # (count,) text, or (count, columns) numbers
    features: torch.Tensor  # (count, features); no columns if they are learned
    of_row: NDArray[np.int64]  # Each row's entry.


def describe_features(values: NDArray, names: list[str], periods: list[float | None]) -> dict[str, Any]:
    spread = values.std(axis=0)
    return {
        "names": names,
        "periods": periods,
        "mean": values.mean(axis=0).tolist(),
        "spread": np.where(spread > 0, spread, 1).tolist(),
        # The column that each feature comes from. A periodic one gives two.
        "columns": [column for column, period in enumerate(periods) for _ in range(2 if period else 1)],
    }


def encode_features(values: NDArray, observed: dict[str, Any]) -> torch.Tensor:
    features = []
    for column, period, mean, spread in zip(
        values.T, *(observed[key] for key in ("periods", "mean", "spread")), strict=True
    ):
        if period:
            angle = 2 * np.pi * (column % period) / period
            features += [np.cos(angle), np.sin(angle)]
        else:
            features.append((column - mean) / spread)
    return torch.from_numpy(np.stack(features, axis=1)).float()


def keys_of(table: Table, columns: list[str]) -> NDArray:
    """Return a name for each row, in which 7 and 7.0 are the same."""
    parts = []
    for column in columns:
        index, distinct = pd.factorize(table.keys(column))
        parts.append(pd.Series(distinct).str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).to_numpy(str)[index])
    return parts[0] if len(parts) == 1 else np.array([", ".join(row) for row in zip(*parts, strict=True)])


def read_feature_table(source: Any, option: str, layout: TableFormat, keys: list[str]) -> pd.DataFrame:
    """Return numeric features indexed by name. The names are in the column `keys`, or else the first."""
    table = read_table(source, option, layout, [*keys, "id", "name"])
    key = next(filter(None, map(table.find, keys)), table.columns[0])
    names = pd.Index(keys_of(table, [key]))
    if names.has_duplicates:
        row = int(names.duplicated().argmax())
        raise InputError(f"{table.place(row, key)} repeats {names[row]!r}. Keep one row for each.")
    columns = [column for column in table.columns if column not in (key, INDEX)]
    if not columns:
        raise InputError(f"{table.name} has no features beside {key!r}. Add columns, or leave out {option}.")
    return pd.DataFrame(table.complete_numbers(columns), names, columns)


def named_side(
    table: Table, keys: NDArray, kind: str, schema: SideSchema, given: pd.DataFrame | None, may_be_new: Any
) -> Side:
    """Look up each row's name. `may_be_new` says, by row, whether it may bring a new learned entry."""
    names = pd.Index(schema["names"], dtype=object)
    features = torch.empty(len(names), 0) if schema["observed"] is None else schema["table"]
    if given is not None and schema["observed"] is not None:
        if absent := [name for name in schema["observed"]["names"] if name not in given]:
            raise InputError(f"--data.{kind}_features has no column {absent[0]!r}, which the model uses. Add it.")
        new = given.loc[~given.index.isin(names), schema["observed"]["names"]]
        names = names.append(new.index)
        features = torch.cat([features, encode_features(new.to_numpy(), schema["observed"])])
    elif schema["observed"] is None:
        names = names.append(pd.Index(keys[np.broadcast_to(may_be_new, keys.shape)], dtype=object)).unique()
        features = torch.empty(len(names), 0)
    index = names.get_indexer(keys)
    if (index < 0).any():
        row = int(index.argmin())
        fix = "Give samples of it with --data.context." if kind == "object" else "Only numeric views can be new."
        fix = fix if schema["observed"] is None else f"Add a row for it to --data.{kind}_features."
        raise InputError(
            f"{table.place(row)} has the unknown {kind} {str(keys[row])!r}. "
            f"{suggest(str(keys[row]), names[:1000])} {fix}"
        )
    return Side(names.to_numpy(str), features, index)


def numeric_side(values: NDArray, schema: SideSchema) -> Side:
    wrapped = np.stack(
        [
            column % period if period else column
            for column, period in zip(values.T, schema["observed"]["periods"], strict=True)
        ],
        axis=1,
    )
    distinct, index = np.unique(wrapped, axis=0, return_inverse=True)
    return Side(distinct, encode_features(distinct, schema["observed"]), index.reshape(-1))
