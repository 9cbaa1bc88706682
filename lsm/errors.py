"""The failures that a user can act on. The commands print them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in a file or an option. The message names file, place, cause and fix."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last good checkpoint is untouched."""


class Interrupted(Exception):
    """A signal stopped the run after it was saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the closest known name, or else with the first few."""
    names = list(known)
    if closest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {closest[0]!r}?"
    return f"There are: {listing(names)}."


def listing(names: Iterable[object], most: int = 12) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, from the {extra!r} extra. "
            f"In the project's folder, run: pip install '.[{extra}]'"
        ) from error
