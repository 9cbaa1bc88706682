"""Types for the options of models and data, with their allowed ranges."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from lsm.errors import InputError

if TYPE_CHECKING:
    # A path or, from Python, the data itself: a DataFrame, an array, a tensor or a dict of arrays.
    Source = Any
else:
    # The command line only ever holds a path.
    Source = str


@dataclasses.dataclass(frozen=True)
class Range:
    description: str
    allows: Callable[[float], bool]


Count = Annotated[int, Range("at least 1", lambda value: value >= 1)]
Several = Annotated[int, Range("at least 2", lambda value: value >= 2)]
Whole = Annotated[int, Range("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Range("above 0", lambda value: 0 < value < float("inf"))]
NonNegative = Annotated[float, Range("at least 0", lambda value: 0 <= value < float("inf"))]
Fraction = Annotated[float, Range("at least 0 and below 1", lambda value: 0 <= value < 1)]


WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list in brackets and quotes, such as '[a,b]' or '[1,2]'",
    dict: "a class, with .class_path after the option's name",
    type(None): "null",
}


def values(options: Any) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


def check_ranges(options: Any, group: str) -> None:
    """Check each field of a dataclass against the range in its type."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        for allowed in _ranges(field.type):
            for item in value if isinstance(value, list) else [value]:
                if item is not None and not allowed.allows(item):
                    raise InputError(f"--{group}.{field.name} is {value}, but must be {allowed.description}.")


def in_words(annotation: Any) -> Iterator[str]:
    """Say what values a type allows."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(str, parts)
    elif (origin or annotation) in WORDS:
        yield WORDS[origin or annotation]
    elif parts:
        for part in parts[:1] if origin is Annotated else parts:
            yield from in_words(part)
    else:
        yield "a value that --help lists"


def takes_only_lists(annotation: Any) -> bool:
    return set(in_words(annotation)) - {"null"} == {WORDS[list]}


def _ranges(annotation: Any) -> Iterator[Range]:
    if isinstance(annotation, Range):
        yield annotation
    for part in get_args(annotation):
        yield from _ranges(part)
