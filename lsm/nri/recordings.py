"""Trajectories from arrays or long tables, as one record an object and frame."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lsm.errors import InputError, listing
from lsm.io.arrays import check_numbers, read_array, read_arrays, require_array
from lsm.io.files import label
from lsm.io.images import natural_order
from lsm.io.tables import INDEX, Table, TableFormat, is_table, read_table

STATES_SHAPE = "(sequences, frames, objects, features)"
USUAL_NAMES = {
    "time": ("time", "frame", "t", "step", "timestamp"),
    "object": ("object", "id", "track", "track_id", "agent", "player", "particle"),
    "sequence": ("sequence",),
}


@dataclasses.dataclass
class Recordings:
    """Records sorted by sequence and frame. `frame` counts from the start of its sequence."""

    name: str
    sequence: NDArray[np.int64]
    frame: NDArray[np.int64]
    object: NDArray[np.int64]
    values: NDArray[np.float64]  # (records, features)
    sequence_names: list[str]
    object_names: list[str]
    feature_names: list[str]
    first_times: NDArray[np.float64]  # By sequence.
    frame_time: float = 0.0  # Unknown for arrays.
    groups: NDArray | None = None  # By sequence.
    edges: NDArray | None = None  # (sequences, sender, receiver)
    left_out: list[str] = dataclasses.field(default_factory=list)

    def lengths(self) -> NDArray[np.int64]:
        ends = np.searchsorted(self.sequence, np.arange(len(self.sequence_names)), side="right")
        return self.frame[ends - 1] + 1


class Columns(NamedTuple):
    time: str | None
    object: str | None
    sequence: str | None
    group: str | None
    features: list[str] | None


def from_arrays(source: Any, group_key: str | None) -> Recordings:
    name = label(source, "--data.path")
    arrays = read_arrays(source, "--data.path", "states")
    states = require_array(arrays, "states", name, STATES_SHAPE)
    if states.ndim != 4 or states.shape[1] < 3 or states.shape[2] < 2:
        raise InputError(
            f"{name}: 'states' has shape {states.shape}, but must be {STATES_SHAPE} with at least 3 frames "
            "and 2 objects. Reshape it; for one sequence or one feature, add an axis of length 1."
        )
    check_numbers(states, f"{name}: 'states'")
    sequences, _, objects, features = states.shape
    edges = arrays.get("edges")
    if edges is not None:
        if edges.shape not in ((sequences, objects, objects), (objects, objects)):
            raise InputError(
                f"{name}: 'edges' has shape {edges.shape}, but must be {(sequences, objects, objects)}: "
                "(sequences, sender, receiver). Correct it, or leave it out."
            )
        check_numbers(edges, f"{name}: 'edges'")
        edges = np.broadcast_to(edges, (sequences, objects, objects))

    def names(key: str, count: int) -> list[str]:
        given = arrays.get(key, np.arange(count))
        if given.shape != (count,):
            raise InputError(f"{name}: {key!r} has shape {given.shape}, but must be ({count},). Correct it.")
        return given.astype(str).tolist()

    if group_key is not None:
        require_array(arrays, group_key, name, "(sequences,)")
    sequence, frame, which = np.indices(states.shape[:3]).reshape(3, -1)
    return Recordings(
        name,
        sequence,
        frame,
        which,
        states.reshape(-1, features).astype(np.float64),
        names("sequence_names", sequences),
        names("object_names", objects),
        names("feature_names", features),
        first_times=np.zeros(sequences),
        groups=None if group_key is None else np.array(names(group_key, sequences)),
        edges=edges,
    )


def from_table(source: Any, layout: TableFormat, columns: Columns) -> Recordings:
    text = [columns.object, columns.sequence, columns.group, *USUAL_NAMES["object"], *USUAL_NAMES["sequence"]]
    table = read_table(source, "--data.path", layout, [name for name in text if name not in (columns.features or ())])
    time_column, object_column = (_key_column(table, role, getattr(columns, role)) for role in ("time", "object"))
    sequence_column = _key_column(table, "sequence", columns.sequence) if columns.sequence else table.find("sequence")
    group_column = columns.group and table.require(columns.group, "Correct --data.group_column.")
    keys = {time_column, object_column, sequence_column, group_column, INDEX}
    others = [column for column in table.columns if column not in keys]
    if columns.features is None:
        features = [column for column in others if table.mostly_numbers(column)]
    else:
        features = [table.require(column, "Correct --data.feature_columns.") for column in columns.features]
    if not features:
        raise InputError(f"{table.name} has no numeric column beside time and object. Add the states.")

    sequence, sequence_names = pd.factorize(
        table.keys(sequence_column) if sequence_column else np.full(len(table), "0")
    )
    object_keys = pd.Series(table.keys(object_column)).str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    object_names = sorted(object_keys.unique(), key=natural_order)
    which = pd.Index(object_names).get_indexer(object_keys)
    times = table.complete_numbers([time_column])[:, 0]
    first_times = pd.Series(times).groupby(sequence).min().to_numpy()
    frame, frame_time = _frames(table, time_column, times - first_times[sequence], sequence)
    if (repeated := pd.MultiIndex.from_arrays([sequence, frame, which]).duplicated()).any():
        row = int(repeated.argmax())
        raise InputError(
            f"{table.place(row)} repeats object {object_keys[row]!r} at time {times[row]:g}. Remove it or, if "
            "the table holds several recordings, give --data.sequence_column."
        )
    values = table.numbers(features, "Correct it, or leave the column out of --data.feature_columns.")
    seen = pd.DataFrame(np.isfinite(values)).groupby(which).any().to_numpy()
    if len(unseen := np.argwhere(~seen & seen.any(axis=1, keepdims=True))):
        raise InputError(
            f"{table.name}: column {features[unseen[0, 1]]!r} has no value for object "
            f"{object_names[unseen[0, 0]]!r}. List the features that all objects have, of "
            f"{listing(features)}, as in --data.feature_columns '[x,y]'."
        )
    order = np.lexsort([which, frame, sequence])
    return Recordings(
        table.name,
        sequence[order],
        frame[order],
        which[order],
        values[order],
        sequence_names.tolist(),
        object_names,
        features,
        first_times,
        frame_time,
        groups=pd.Series(table.keys(group_column)).groupby(sequence).first().to_numpy(str) if group_column else None,
        left_out=[column for column in others if column not in features],
    )


def read_candidates(source: Any, layout: TableFormat, object_names: list[str]) -> NDArray[np.int64]:
    """Return distinct (sender, receiver) indices, from a table of names or an array of indices."""
    option = "--data.candidate_edges"
    if is_table(source):
        table = read_table(source, option, layout, ["sender", "receiver"])
        columns = [table.require(name, "It needs 'sender' and 'receiver'.") for name in ("sender", "receiver")]
        pairs = np.stack([pd.Index(object_names).get_indexer(table.keys(column)) for column in columns], axis=1)
        if len(unknown := np.argwhere(pairs < 0)):
            raise InputError(
                f"{table.place(unknown[0, 0], columns[unknown[0, 1]])} names no object of the trajectories. "
                f"They are: {listing(object_names)}."
            )
    else:
        pairs = read_array(source, option)
        if pairs.shape[1:] != (2,) or not np.isin(pairs, np.arange(len(object_names))).all():
            raise InputError(
                f"{label(source, option)} must be shaped (edges, 2) and hold a sender's and a receiver's "
                f"index, from 0 to {len(object_names) - 1}. Its shape is {pairs.shape}."
            )
    pairs = np.unique(pairs[pairs[:, 0] != pairs[:, 1]].astype(np.int64), axis=0)
    if not len(pairs):
        raise InputError(f"{label(source, option)} joins no two different objects. Add an edge.")
    return pairs


def _key_column(table: Table, role: str, given: str | None) -> str:
    fix = f"Name the {role} column with --data.{role}_column."
    if given is not None:
        return table.require(given, fix)
    found = [column for name in USUAL_NAMES[role] if (column := table.find(name))]
    if len(found) > 1:
        raise InputError(f"{table.name} has both {found[0]!r} and {found[1]!r}. {fix}")
    return found[0] if found else table.require(role, fix)


def _frames(table: Table, column: str, elapsed: NDArray, sequence: NDArray) -> tuple[NDArray[np.int64], float]:
    """Put times on a regular grid. Frames that nobody is in stay, as gaps."""
    order = np.lexsort([elapsed, sequence])
    steps = np.diff(elapsed[order]) * (np.diff(sequence[order]) == 0)
    if not steps.any():
        raise InputError(f"{table.name}: column {column!r} has one time a sequence. Check --data.time_column.")
    usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
    # Rounding each step, and not each time, tolerates times that were written with few digits.
    counts = np.round(steps / usual)
    uneven = (np.abs(steps / usual - counts) > 0.25) & (counts < 5)
    if uneven.any():
        row = int(order[uneven.argmax() + 1])
        raise InputError(
            f"{table.place(row, column)} is {steps[uneven.argmax()]:g} after the time before it, but frames are "
            f"{usual:g} apart. Resample the tracks at a regular rate."
        )
    total = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    frame = np.empty_like(total)
    frame[order] = total - total[np.searchsorted(sequence[order], sequence[order])]
    return frame, float(steps.sum() / counts.sum())
