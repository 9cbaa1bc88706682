"""Opening and replacing files."""

import contextlib
import errno
import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec

from lsm.errors import InputError, TrainingError, suggest
from lsm.memory import installed_memory, require_memory

COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
# Parsing takes about this many bytes of memory for each byte of text.
PARSING_FACTOR = 10
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read as {expected}: {error}. Save it again.") from error


def read_bytes(path: Path) -> bytes:
    job, fix = f"Reading {path}", "Save it as .npy, which is read from disk as needed, or give a part of it."
    require_memory(PARSING_FACTOR * path.stat().st_size, job, fix)
    with fsspec.filesystem("file").open(str(path), compression="infer") as file:
        # A compressed file does not tell its size.
        content = file.read(installed_memory() // PARSING_FACTOR + 1)
    require_memory(PARSING_FACTOR * len(content), job, fix)
    return content


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Could not write {path}: {error.strerror or error}."
        if error.errno in NO_ROOM:
            advice = "What was saved before is intact. Make room, then run the command again."
            raise TrainingError(f"{cause} {advice}") from error
        raise InputError(f"{cause} Choose a folder that you can write to.") from error


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path beside `path` that takes its place once it is written whole.

    A `durable` file also survives a loss of power, at the cost of a wait for the disk.
    """
    partial = path.with_name(f".partial-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
