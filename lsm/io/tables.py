"""Tables of any format, with errors that name the cell."""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lsm.errors import InputError, import_extra, suggest
from lsm.io.delimited import DECIMAL_COMMA, PERHAPS_THOUSANDS, SAMPLE_LINES, TableFormat, find_header, read_delimited
from lsm.io.files import existing, is_path, kind, label, reading

__all__ = ["INDEX", "Table", "TableFormat", "is_table", "read_table"]

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".parquet", *SPREADSHEETS)
MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "?", "-", "--", "."}
THOUSANDS = r"(?<=\d),(?=\d{3}\b)"
SUMMARIES = {"total", "totals", "grandtotal", "sum", "mean", "average"}
# The name of a first column that has none, as pandas and R write their row labels.
INDEX = "index"


def loose(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


class Table:
    """A frame whose index holds each row's line or row number in the source."""

    def __init__(
        self, frame: pd.DataFrame, name: str, row_word: str, decimal: str | None = None, commas_read: bool = False
    ) -> None:
        self.frame, self.name, self.row_word = frame, name, row_word
        self.decimal = "," if commas_read else decimal
        # Whether a fraction in a column of numbers was written with a point.
        self.points_read = row_word == "line" and not commas_read
        self.columns: list[str] = list(frame.columns)
        self._exact = set(self.columns)
        self._loose = collections.defaultdict(list)
        for column in self.columns:
            self._loose[loose(column)].append(column)

    def __len__(self) -> int:
        return len(self.frame)

    def place(self, row: int, column: str | None = None) -> str:
        where = f"{self.name}, {self.row_word} {self.frame.index[row]}"
        return where if column is None else f"{where}, column {column!r}"

    def find(self, name: str) -> str | None:
        """Return the column of that name, or the only one that differs just by case and spaces."""
        if name in self._exact:
            return name
        similar = self._loose.get(loose(name), [])
        return similar[0] if len(similar) == 1 else None

    def require(self, name: str, fix: str) -> str:
        column = self.find(name)
        if column is None:
            raise InputError(f"{self.name} has no column {name!r}. {suggest(name, self.columns)} {fix}")
        return column

    def text(self, column: str) -> NDArray[np.str_]:
        index, distinct = pd.factorize(self.frame[column])
        # A gap has the index -1.
        return np.array([*map(_as_typed, distinct.astype(object)), ""])[index]

    def keys(self, column: str) -> NDArray[np.str_]:
        """Return a text column that must have no empty cell."""
        keys = self.text(column)
        if (keys == "").any():
            place = self.place(int((keys == "").argmax()), column)
            raise InputError(f"{place} is empty. Fill it in, or remove the row.")
        return keys

    def is_numeric(self, column: str) -> bool:
        cells = self.frame[column]
        return _holds_numbers(cells) or not _parse(_cleaned(cells).str.replace(",", "."))[1].any()

    def mostly_numbers(self, column: str) -> bool:
        """Say whether a column is one of measurements, even if a few cells are mistyped."""
        cells = self.frame[column]
        if _holds_numbers(cells):
            return bool(cells.notna().any())
        values, unread = _parse(_cleaned(cells).str.replace(",", "."))
        return bool(np.isfinite(values).sum() > unread.sum())

    def numbers(self, columns: Sequence[str], fix: str = "Correct it.") -> NDArray[np.float64]:
        """Return (rows, columns) with NaN for a gap. `fix` is the advice for a cell that holds text."""
        frame = self.frame[list(columns)]
        plain = np.array([_holds_numbers(dtype) for dtype in frame.dtypes], dtype=bool)
        values = np.empty(frame.shape)
        values[:, plain] = frame.loc[:, plain].to_numpy(np.float64, na_value=np.nan)
        # Most cells of a column with words for its gaps are plain numbers, so only the others get a closer look.
        odd = {}
        for index in np.flatnonzero(~plain).tolist():
            cells = _as_strings(frame.iloc[:, index])
            values[:, index] = pd.to_numeric(cells, errors="coerce")
            odd[index] = _cleaned(cells[np.isnan(values[:, index])])
        comma = self._uses_decimal_comma(list(odd.values()))
        if comma:
            self._refuse_points(frame, values, plain)
        for index, cells in odd.items():
            rows = np.flatnonzero(np.isnan(values[:, index]))
            written = cells.str.replace(",", ".") if comma else cells.str.replace(THOUSANDS, "", regex=True)
            values[rows, index], unread = _parse(written)
            if unread.any():
                first = int(unread.argmax())
                place = self.place(rows[first], columns[index])
                raise InputError(f"{place} holds {cells.iloc[first]!r}, not a number. {fix}")
        if np.isinf(values).any():
            row, index = np.argwhere(np.isinf(values))[0]
            raise InputError(f"{self.place(row, columns[index])} is infinite. Correct it, or leave it empty.")
        return values

    def complete_numbers(self, columns: Sequence[str]) -> NDArray[np.float64]:
        values = self.numbers(columns)
        if np.isnan(values).any():
            row, index = np.argwhere(np.isnan(values))[0]
            raise InputError(f"{self.place(row, columns[index])} is empty. Fill it in, or remove the row.")
        return values

    def _uses_decimal_comma(self, texts: list[pd.Series]) -> bool:
        if self.decimal is not None:
            return self.decimal == ","
        doubtful = None
        for cells in texts:
            with_comma = cells[cells.str.fullmatch(DECIMAL_COMMA.pattern)]
            if not with_comma.str.fullmatch(PERHAPS_THOUSANDS.pattern).all():
                return True
            doubtful = with_comma if len(with_comma) else doubtful
        if doubtful is not None:
            raise InputError(
                f"{self.name}, {self.row_word} {doubtful.index[0]}: the comma in {doubtful.iloc[0]!r} may "
                "mark decimals or thousands. Give --data.decimal ',' or --data.decimal '.'"
            )
        return False

    def _refuse_points(self, frame: pd.DataFrame, values: NDArray, plain: NDArray) -> None:
        pointed = (values % 1 > 0) & plain & self.points_read
        for index in np.flatnonzero(~plain).tolist():
            pointed[:, index] = _as_strings(frame.iloc[:, index]).str.contains(r"\d\.\d")
        if pointed.any():
            row, index = np.argwhere(pointed)[0]
            raise InputError(
                f"{self.place(row, frame.columns[index])} has a point, but the table's decimal mark is a comma. "
                "Save it with one decimal mark and no thousands separator."
            )


def is_table(source: Any) -> bool:
    return isinstance(source, pd.DataFrame) or (is_path(source) and kind(Path(source)) in TABLES)


def read_table(source: Any, option: str, layout: TableFormat, text: Collection[str | None] = ()) -> Table:
    """Read a file or wrap a DataFrame. Columns named in `text` keep their spelling, such as 007."""
    name, row_word, commas_read = label(source, option), "row", False
    if isinstance(source, pd.DataFrame):
        frame = _from_frame(source)
    elif not is_table(source):
        raise InputError(f"{name} is not a table. Give {option} a file ending in {', '.join(TABLES)}.")
    else:
        path = existing(source)
        with reading(path, "a table"):
            if kind(path) == ".parquet":
                import_extra("pyarrow", "formats", f"Reading {path}")
                frame = _from_frame(pd.read_parquet(path))
            elif kind(path) in SPREADSHEETS:
                frame = _from_spreadsheet(path, layout)
            else:
                kept = {loose(column) for column in text if column} | {""}
                frame, commas_read = read_delimited(path, layout, lambda column: loose(column) in kept)
                row_word = "line"
        frame = _without_blanks(frame, blank_rows=kind(path) != ".parquet")
    table = Table(_named(frame, name), name, row_word, layout.decimal, commas_read)
    _refuse_summary_row(table)
    _refuse_units_row(table)
    return table


def _refuse_summary_row(table: Table) -> None:
    for position, cell in enumerate(table.frame.iloc[-1, :3]):
        if (
            isinstance(cell, str)
            and loose(cell).rstrip(":") in SUMMARIES
            and (table.frame.iloc[:, position] == cell).sum() == 1
        ):
            raise InputError(
                f"{table.place(-1)} is labelled {cell!r}, like a summary of the others. Remove or rename it."
            )


def _refuse_units_row(table: Table) -> None:
    """A row of dashes for 'no unit' would pass for a sample with gaps."""
    if not any(map(_holds_numbers, table.frame.dtypes)):
        first = _cleaned(table.frame.iloc[0])
        dashes = first.index[first.isin(["-", "--"])]
        if (
            len(dashes) > 1
            and np.isnan(_parse(first.str.replace(",", "."))[0]).all()
            and table.mostly_numbers(dashes[-1])
        ):
            raise InputError(f"{table.place(0)} has dashes and no number, like a row of units. Remove it.")


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    numbered = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None and frame.index.start == 0
    frame = frame.reset_index(drop=numbered, allow_duplicates=True)
    return frame.set_axis([str(name).strip() for name in frame.columns], axis=1).set_axis(frame.index + 1)


def _from_spreadsheet(path: Path, layout: TableFormat) -> pd.DataFrame:
    calamine = import_extra("python_calamine", "formats", f"Reading {path}")
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, engine="calamine", na_filter=False)
    except calamine.CalamineError as error:
        raise ValueError(error) from error
    filled = {title: sheet for title, sheet in sheets.items() if sheet.size}
    if len(filled) != 1:
        raise InputError(f"{path} has {len(filled)} sheets with data. Save the one to use as its own file.")
    (sheet,) = filled.values()
    sample = [[_as_typed(cell) for cell in row] for row in sheet.head(SAMPLE_LINES).to_numpy()]
    skipped, names = find_header(path, sample, layout.header_row)
    body = sheet.iloc[skipped:]
    return body.mask(body == "").infer_objects().set_axis(names, axis=1).set_axis(body.index + 1)


def _without_blanks(frame: pd.DataFrame, blank_rows: bool) -> pd.DataFrame:
    empty = frame.isna().to_numpy()
    if blank_rows:
        # A line of spaces alone reads as one cell.
        empty[:, 0] |= frame.iloc[:, 0].map(lambda cell: isinstance(cell, str) and not cell.strip()).to_numpy(bool)
    rows = ~(empty.all(axis=1) & blank_rows)
    return frame.loc[rows, ~(empty.all(axis=0) & (frame.columns == ""))]


def _named(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    columns = list(frame.columns)
    if not len(frame):
        raise InputError(f"{name} has no rows of data.")
    if columns[0] in ("", "Unnamed: 0"):
        columns[0] = INDEX
    if "" in columns:
        raise InputError(f"{name}: column {columns.index('') + 1} has values but no name. Name or remove it.")
    column, count = collections.Counter(columns).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} has {count} columns named {column!r}. Rename all but one.")
    return frame.set_axis(columns, axis=1)


def _holds_numbers(cells_or_type: Any) -> bool:
    types = pd.api.types
    return types.is_numeric_dtype(cells_or_type) and not types.is_complex_dtype(cells_or_type)


def _as_typed(cell: Any) -> str:
    # A column of whole numbers with a gap, or from a spreadsheet, arrives as floats.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _as_strings(cells: pd.Series) -> pd.Series:
    return cells.astype(object).where(cells.notna(), "").astype(str)


def _cleaned(cells: pd.Series) -> pd.Series:
    return _as_strings(cells).str.strip().str.replace("\N{MINUS SIGN}", "-")


def _parse(cells: pd.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the numbers, and where a cell is neither a number nor a gap."""
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
    unread = np.isnan(values)
    unread[unread] = ~cells[unread].str.lower().isin(MISSING).to_numpy()
    return values, unread
