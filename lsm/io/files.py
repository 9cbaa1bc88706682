"""Opening and replacing files."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec

from lsm.errors import InputError, suggest

COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def label(source: Any, option: str) -> str:
    """Name a source in a message."""
    return str(source) if is_path(source) else f"the {type(source).__name__} given as {option}"


def existing(source: Any) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = suggest(path.name, sorted(beside)) if beside else "Check the path."
        raise InputError(f"{path} does not exist. {advice}")
    return path


def kind(path: Path) -> str:
    """Return the suffix in lower case, looking past that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Turn a library's complaint about a file into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read as {expected}: {error}. Save it again.") from error


def read_bytes(path: Path) -> bytes:
    with fsspec.filesystem("file").open(str(path), compression="infer") as file:
        return file.read()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside `path` that takes its place once it is written whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
