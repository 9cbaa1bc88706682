"""Text tables, as people and spreadsheets save them."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from bs4 import UnicodeDammit

from lsm.errors import InputError
from lsm.io.files import read_bytes

SEPARATORS = ("\t", ";", ",", "|")
NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
# The layout is judged from this many lines.
SAMPLE_LINES = 40
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class TableFormat(NamedTuple):
    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    encoding: str | None = None


def read_delimited(path: Path, layout: TableFormat, is_text: Callable[[str], bool]) -> tuple[pd.DataFrame, bool]:
    """Return the rows indexed by line number, and whether their numbers were read with decimal commas.

    Columns whose name `is_text` stay exactly as typed.
    """
    stated = [layout.encoding] if layout.encoding else []
    decoded = UnicodeDammit(read_bytes(path), stated, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (stated and decoded.original_encoding != stated[0].lower()):
        raise InputError(f"{path} is not text in the expected encoding. Give --data.encoding, or save as CSV.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")

    head = text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    separator = _separator(path, head, layout.separator)
    if separator == " ":
        text, separator = re.sub(r"(?m)^ +| +$", "", re.sub(r"[ \t]+", " ", text)), " "
    sample = list(itertools.islice(_records(text, separator), SAMPLE_LINES))
    skipped, names = find_header(path, sample, layout.header_row)

    # One more than the header has, as some programs end each row with a separator.
    width = max(len(names), *map(len, sample[skipped:]), 0) + 1
    names += [""] * (width - len(names))
    cells = [cell for row in sample[skipped:] for name, cell in zip(names, row, strict=False) if not is_text(name)]
    commas = separator != "," and layout.decimal != "." and _has_only_decimal_commas(cells)
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            decimal="," if commas else ".",
            header=None,
            names=range(width),
            index_col=False,
            skiprows=skipped,
            skip_blank_lines=False,
            skipinitialspace=separator != " ",
            keep_default_na=False,
            na_values=[""],
            dtype={index: str for index, name in enumerate(names) if is_text(name)},
            low_memory=False,
        )
    except pd.errors.ParserError:
        frame = None
    expected = len(sample[skipped - 1]) if skipped and layout.header_row != 0 else len(sample[skipped])
    if frame is None or frame[expected - 1].isna().any() or frame.iloc[:, expected:].notna().any(axis=None):
        _check_widths(path, text, separator, skipped, expected)
    if frame is None:
        raise InputError(f"{path} has a quotation mark that is never closed. Close or remove it.")
    frame.columns = pd.Index(names)
    frame.index += skipped + 1
    return frame, commas


def _has_only_decimal_commas(cells: list[str]) -> bool:
    sure = any(DECIMAL_COMMA.fullmatch(cell) and not PERHAPS_THOUSANDS.fullmatch(cell) for cell in cells)
    return sure and not any("." in cell and NUMBER.fullmatch(cell.strip()) for cell in cells)


def find_header(path: Path, sample: Sequence[Sequence[str]], stated: int | None) -> tuple[int, list[str]]:
    """Return how many rows precede the data, and the column names."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in sample]
    if not any(filled):
        raise InputError(f"{path} is empty.")
    if stated is not None and stated > len(sample):
        raise InputError(f"{path} has no header at line {stated}. Correct --data.header_row.")
    # A title or a note fills few cells. A header may leave one empty, above an index.
    first = next(
        index
        for index, count in enumerate(filled)
        if count > max(filled) / 2 or (count == 1 < max(filled) < 3 and not sample[index][0].strip())
    )
    if stated == 0:
        return first, [str(column) for column in range(1, len(sample[first]) + 1)]
    header = first if stated is None else stated - 1
    names = [" ".join(cell.split()) for cell in sample[header]]
    given = [name for name in names if name]
    counts_columns = any(given == [str(start + n) for n in range(len(given))] for start in (0, 1))
    if stated is None and all(map(NUMBER.fullmatch, given)) and not counts_columns:
        raise InputError(
            f"{path}, line {header + 1} holds only numbers, which may be column names or data. "
            f"Give --data.header_row {header + 1} if they are names, or --data.header_row 0 if there are none."
        )
    return header + 1, names


def _separator(path: Path, lines: list[str], stated: str | None) -> str:
    if stated is not None:
        separator = NAMED_SEPARATORS.get(stated, stated)
        if len(separator) != 1:
            raise InputError(f"--data.separator is {stated!r}. Give one character, 'tab' or 'space'.")
        return separator
    lines = [line for line in lines if line.strip()]

    def agreement(widths: Iterable[int]) -> int:
        return max(collections.Counter(width for width in widths if width > 1).values(), default=0)

    # A tie goes to the earlier one, as the commas in "1,5;2,5" are decimal marks.
    votes = {mark: agreement(map(len, csv.reader(lines, delimiter=mark))) for mark in SEPARATORS}
    best = max(votes, key=lambda mark: votes[mark])
    if votes[best]:
        return best
    return " " if lines and agreement(len(line.split()) for line in lines) == len(lines) else ","


def _records(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ")


def _check_widths(path: Path, text: str, separator: str, skipped: int, expected: int) -> None:
    """pandas pads a short row with gaps, which would hide a file that was cut off."""
    records = list(itertools.islice(_records(text, separator), skipped + 1))
    fewest = expected - bool(skipped and records[skipped - 1][-1:] == [""])
    for line, cells in enumerate(_records(text, separator), start=1):
        blank = not any(map(str.strip, cells))
        if line > skipped and not blank and (len(cells) < fewest or any(map(str.strip, cells[expected:]))):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells separated by {separator!r}, but the header has "
                f"{expected}. Mend the line, or set --data.separator or --data.header_row."
            )
