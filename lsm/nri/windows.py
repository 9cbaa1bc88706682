"""Cutting recordings into windows, such that no frame is in two splits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lsm.errors import InputError
from lsm.memory import require_memory
from lsm.nri.recordings import Recordings
from lsm.training.splits import TEST, TRAIN, VAL, held_out_count

USUAL_WINDOW = 49
SHORTEST_WINDOW = 4
# With fewer sequences than this, blocks of time are held out in place of whole sequences.
FEW_SEQUENCES = 5
LONGEST_WHOLE_SEQUENCE = 1000


class Spans(NamedTuple):
    """Stretches of frames, one an entry."""

    sequence: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]
    split: NDArray[np.int64]


def default_window(lengths: NDArray) -> int:
    """Return 0, for whole sequences, unless they are few or very long."""
    if len(lengths) >= FEW_SEQUENCES or (len(lengths) >= 3 and lengths.max() < 2 * USUAL_WINDOW):
        return 0 if lengths.max() <= LONGEST_WHOLE_SEQUENCE else USUAL_WINDOW
    return int(np.clip(lengths.max() // 5, SHORTEST_WINDOW, USUAL_WINDOW))


def whole_sequences(lengths: NDArray, split: NDArray) -> Spans:
    return Spans(np.arange(len(lengths)), np.zeros_like(lengths), lengths, split)


def time_blocks(lengths: NDArray, window: int, val_fraction: float, test_fraction: float) -> Spans:
    """Hold out the end of each sequence that is long enough: a block to validate, then one to test."""
    blocks = []
    for sequence, length in enumerate(lengths.tolist()):
        val, test = (
            max(window, held_out_count(length, share)) if share else 0 for share in (val_fraction, test_fraction)
        )
        if length - val - test < window:
            if length == lengths.max():
                raise InputError(
                    f"The longest recording has {length} frames, too few for a window of {window} to train on "
                    f"beside {val + test} held-out frames. Lower --data.window, or set --data.val_fraction "
                    "and --data.test_fraction to 0."
                )
            val = test = 0
        edges = [0, length - val - test, length - test, length]
        blocks += [(sequence, *edges[index : index + 2], split) for index, split in enumerate((TRAIN, VAL, TEST))]
    return Spans(*np.array([block for block in blocks if block[1] < block[2]]).T)


def cut(spans: Spans, window: int, stride: int) -> Spans:
    """Cover each span with windows. The last ends where the span does, so that no frame is left out."""
    counts = 1 + np.ceil(np.maximum(spans.stop - spans.start - window, 0) / stride).astype(np.int64)
    require_memory(100.0 * counts.sum(), f"Cutting {counts.sum():,} windows", "Check the time column.")
    sequence, start, stop, split = (np.repeat(part, counts) for part in spans)
    index = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    window_stop = np.minimum(start + index * stride + window, stop)
    return Spans(sequence, np.maximum(window_stop - window, start), window_stop, split)


def gather(recordings: Recordings, spans: Spans, origin: NDArray) -> tuple[Spans, NDArray, NDArray]:
    """Return the spans that hold records, their states less `origin`, and their rosters.

    States are (windows, frames, slots, features), with NaN for gaps and before a short window's start.
    A roster gives each slot's object, or -1. Where objects come and go, a window has slots for its own
    alone, so that the cost follows the crowd and not all who ever passed.
    """
    period = int(spans.stop.max()) + 1
    keys = recordings.sequence * period + recordings.frame
    first, last = (np.searchsorted(keys, spans.sequence * period + edge) for edge in (spans.start, spans.stop))
    filled = last > first
    spans, first, counts = Spans(*(part[filled] for part in spans)), first[filled], (last - first)[filled]
    window = np.repeat(np.arange(len(counts)), counts)
    record = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)

    objects = len(recordings.object_names)
    members, member_of_record = np.unique(window * objects + recordings.object[record], return_inverse=True)
    member_window, member_object = np.divmod(members, objects)
    slot = np.arange(len(members)) - np.searchsorted(member_window, member_window)
    if slot.max() + 1 > objects / 2:
        slot, slots = member_object, objects
        roster = np.tile(np.arange(objects), (len(counts), 1))
    else:
        slots = max(2, slot.max() + 1)
        roster = np.full((len(counts), slots), -1)
        roster[member_window, slot] = member_object

    shape = (len(counts), int((spans.stop - spans.start).max()), slots, recordings.values.shape[1])
    require_memory(12.0 * np.prod(shape, dtype=float), f"Holding windows shaped {shape}", "Raise --data.stride.")
    states = np.full(shape, np.nan, dtype=np.float32)
    frame = recordings.frame[record] - spans.stop[window] + shape[1]
    states[window, frame, slot[member_of_record]] = recordings.values[record] - origin
    return spans, states, roster
