"""Numeric arrays from files or from Python. No reader here runs code from a file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lsm.errors import InputError, listing
from lsm.io.files import existing, is_path, kind, label, read_bytes, reading
from lsm.memory import require_memory

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_arrays(source: Any, option: str, sole_name: str) -> dict[str, NDArray]:
    """Return a source's arrays by name. One that has no name is called `sole_name`."""
    if isinstance(source, Mapping):
        return {name: _to_numpy(value) for name, value in source.items()}
    if not is_path(source):
        return {sole_name: _to_numpy(source)}
    path = existing(source)
    with reading(path, "arrays"):
        if kind(path) in (".npy", ".npz"):
            arrays = _read_numpy(path, sole_name)
        elif kind(path) == ".mat":
            from scipy.io import loadmat

            arrays = {name: value for name, value in loadmat(path).items() if not name.startswith("__")}
        elif "idx" in path.name.lower() and path.is_file():
            arrays = {sole_name: _read_idx(read_bytes(path))}
        else:
            raise InputError(
                f"{path} is of no known type. Give {option} a table (.csv, .tsv, .xlsx, .parquet) or "
                "arrays (.npz, .npy, .mat, IDX)."
            )
    return arrays


def read_array(source: Any, option: str) -> NDArray:
    arrays = read_arrays(source, option, "")
    if len(arrays) != 1:
        raise InputError(
            f"{label(source, option)} holds {len(arrays)} arrays ({listing(arrays)}), but {option} takes "
            "one. Save it alone with numpy.save."
        )
    return next(iter(arrays.values()))


def require_array(arrays: Mapping[str, NDArray], key: str, name: str, shape: str) -> NDArray:
    if key not in arrays:
        raise InputError(f"{name} has no array {key!r}, only {listing(arrays)}. Add it, shaped {shape}.")
    return arrays[key]


def check_numbers(values: NDArray, place: str) -> None:
    """Refuse anything but finite numbers and NaN, the mark of a gap."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{place} holds values of type {values.dtype}. Save it as numbers, with NaN for gaps.")
    if not values.size:
        raise InputError(f"{place} is empty: its shape is {values.shape}.")
    # Unlike isinf, these make no copy of an array that is mapped from disk.
    if np.isinf([np.fmax.reduce(values, axis=None), np.fmin.reduce(values, axis=None)]).any():
        index = np.argwhere(np.isinf(values))[0].tolist()
        raise InputError(f"{place} is infinite at index {index}. Correct it, or put NaN there.")


def _to_numpy(value: Any) -> NDArray:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _read_numpy(path: Path, sole_name: str) -> dict[str, NDArray]:
    try:
        loaded = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {sole_name: loaded}
        with loaded:
            size = sum(member.file_size for member in loaded.zip.infolist())
            require_memory(size, f"Reading {path}", "Save the samples as .npy, which is read from disk as needed.")
            return dict(loaded)
    except ValueError as error:
        if "pickle" not in str(error).lower() and "Python objects" not in str(error):
            raise
        raise InputError(
            f"{path} is not plain NumPy data. Python objects are never loaded, as they can run code. "
            "Save numbers, and convert text with array.astype(str)."
        ) from error


def _read_idx(content: bytes) -> NDArray:
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise ValueError("it does not start like an IDX file")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    values = np.frombuffer(content, IDX_TYPES[content[2]], math.prod(shape), offset=4 + 4 * len(shape))
    return values.reshape(shape).astype(values.dtype.newbyteorder("="))
