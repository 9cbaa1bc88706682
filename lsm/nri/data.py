"""The DataModule for a user's trajectories."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lsm.errors import InputError, listing, suggest
from lsm.io.tables import is_table, loose
from lsm.memory import require_memory
from lsm.nri import recordings as readers
from lsm.nri import scaling, windows
from lsm.nri.recordings import Recordings
from lsm.options import Count, Source, Whole
from lsm.training.data import Data, Schema, TableOptions, fingerprint
from lsm.training.splits import TRAIN, split_groups

# Edges times frames in a training batch and in an evaluation batch, and the bytes that each costs.
STEP_SIZE, EVALUATION_SIZE, BYTES_EACH = 16_000, 60_000, 4_000
MOST_TRUE_TYPES = 16


class Tracks(NamedTuple):
    states: Tensor  # (sequences, frames, objects, features), less the schema's origin; NaN marks a gap
    edges: Tensor | None  # The true types, (sequences, sender, receiver). Training never sees them.


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class WindowData(Data[Tracks]):
    """Windows of trajectories, read from a file or simulated."""

    horizon: Count = 20
    """Frames ahead that held-out forecasts are scored, at most half of a window."""
    epoch_steps: Count = 100
    """The fewest steps in an epoch. A small data set is passed over several times to make them up."""

    # Frames at the end of each sequence that only score forecasts.
    future_frames = 0

    def arrange(
        self, source: Recordings, spans: windows.Spans, fitted: Schema | None, positions: list[int] | None
    ) -> None:
        """Set the content, and for a new model the schema."""
        self.source, self.notes = source, [f"Columns left out: {listing(source.left_out)}."] * bool(source.left_out)
        # Subtracted in float64, so that map coordinates keep their digits in float32.
        origin = np.array(fitted["origin"]) if fitted else _origin(source.values)
        self.spans, states, self.roster = windows.gather(source, spans, origin)
        self.split = self.spans.split
        self.content = Tracks(torch.from_numpy(states), self._true_types(source))
        self.schema = fitted or self._fit_schema(states, origin, positions)

    def _true_types(self, source: Recordings) -> Tensor | None:
        if source.edges is None:
            return None
        pairs = ~np.eye(source.edges.shape[1], dtype=bool)
        values = source.edges[:, pairs]
        distinct, types = np.unique(values, return_inverse=True)
        edges = np.zeros(source.edges.shape, dtype=np.uint8)
        # Many different values are weights, which say only whether there is an edge.
        edges[:, pairs] = types.reshape(values.shape) if len(distinct) <= MOST_TRUE_TYPES else values != 0
        return torch.from_numpy(edges[self.spans.sequence])

    def _fit_schema(self, states: NDArray, origin: NDArray, positions: list[int] | None) -> Schema:
        training = states[self.split == TRAIN, : states.shape[1] - self.future_frames]
        triples = scaling.transitions(training)
        if len(triples) < 2 or (triples[:, 1] == triples[:, 2]).all():
            raise InputError(
                f"{self.source.name} has no object that moves over three frames in a row, outside the held-out "
                "part. Check the time column and the features."
            )
        positions = scaling.find_positions(triples) if positions is None else positions
        return {
            "features": self.source.feature_names,
            "objects": self.source.object_names if self.has_fixed_roster() else None,
            "frames": training.shape[1],
            "positions": positions,
            "origin": origin.tolist(),
            "scaling": scaling.fit_scaling(training, positions),
            "frame_time": self.source.frame_time,
            "candidates": None,
        }

    def has_fixed_roster(self) -> bool:
        return self.roster.shape[1] == len(self.source.object_names)

    def edge_count(self) -> int:
        candidates, slots = self.schema["candidates"], self.roster.shape[1]
        return slots * (slots - 1) if candidates is None else len(candidates)

    def settle_batch_size(self) -> None:
        if self.batch_size is None:
            self.batch_size = int(
                np.clip(STEP_SIZE // (self.edge_count() * min(self.content.states.shape[1], 24)), 2, 16)
            )
        require_memory(*self.working_memory())

    def working_memory(self) -> tuple[float, str, str]:
        """Return the bytes that any model needs for these windows, what for, and how to need fewer."""
        assert self.batch_size is not None
        (count, frames, slots, _), edges = self.content.states.shape, self.edge_count()
        step = BYTES_EACH * edges * self.batch_size * min(frames, 24) + 200.0 * edges * frames
        return (
            step + count * (16.0 * slots**2 + 100.0 * edges),
            f"Fitting {count:,} windows of {slots:,} objects and {edges:,} possible edges",
            "List the pairs that may interact in --data.candidate_edges, or lower --data.batch_size.",
        )

    def training_strata(self) -> Sequence[Tensor]:
        assert self.batch_size is not None
        rows = self.rows("train")
        passes = math.ceil(self.epoch_steps * self.batch_size / len(rows))
        # Each pass gets row numbers of its own, and with them its own noise.
        return [(rows + len(self.split) * torch.arange(passes)[:, None]).flatten()]

    def fetch(self, rows: Tensor) -> Tracks:
        return super().fetch(rows % len(self.split))

    def evaluation_batch_size(self) -> int:
        return max(1, EVALUATION_SIZE // (self.edge_count() * self.content.states.shape[1]))

    def observed(self, states: Tensor) -> Tensor:
        return states[:, : states.shape[1] - self.future_frames]

    def describe(self) -> list[str]:
        source, states = self.source, self.observed(self.content.states)
        features = source.feature_names
        positions = [features[index] for index in self.schema["positions"]]
        lines = [
            f"{source.name}: {len(source.sequence_names):,} sequences of {len(source.object_names):,} objects, "
            f"as {len(states):,} windows of up to {states.shape[1]:,} frames.",
            f"Features: {listing(features)}. Coordinates: {listing(positions) or 'none'}.",
            f"{self.edge_count():,} possible edges. Objects are absent from "
            f"{states.isnan().any(-1).float().mean():.1%} of their frames.",
            self.describe_split("windows"),
        ]
        return lines + self.notes


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TrajectoryData(TableOptions, WindowData):
    """Trajectories of several objects."""

    path: Source | None = None
    """An .npz with 'states' (sequences, frames, objects, features), or a table with a row a frame and object."""
    time_column: str | None = None
    """The table's column of times or frame numbers. By default 'time' or 'frame'."""
    object_column: str | None = None
    """The table's column of object names. By default 'object' or 'id'."""
    sequence_column: str | None = None
    """The table's column that tells recordings apart. By default 'sequence', if there is one."""
    feature_columns: list[str] | None = None
    """The table's columns that make up the state. By default all other numeric ones."""
    group_column: str | None = None
    """A column, or an array in the .npz, whose sequences stay in one split."""
    position_features: list[int | str] | None = None
    """The features that are coordinates, by index or name. By default they are found from the data."""
    candidate_edges: Source | None = None
    """The only pairs that may interact: a table with 'sender' and 'receiver', or an (edges, 2) array."""
    window: Whole | None = None
    """Frames that share one graph, or 0 for whole sequences. By default few or long sequences are cut."""
    stride: Count | None = None
    """Frames from one window's start to the next. By default the window's length."""

    sources = ("path", "candidate_edges")
    inputs = ("path",)

    def read(self, fitted: Schema | None) -> None:
        source = self._read_recordings(fitted)
        candidates = None
        if self.candidate_edges is not None and not fitted:
            candidates = readers.read_candidates(self.candidate_edges, self.table_format(), source.object_names)
        elif fitted and fitted["candidates"] is not None:
            candidates = fitted["candidates"].numpy()
        self.fingerprint = fingerprint(
            [source.sequence, source.frame, source.object, source.values, source.groups, candidates]
        )
        self.arrange(source, self._spans(source, fitted), fitted, self._positions(source))
        if candidates is not None:
            require_same_objects(self, self.schema, "--data.candidate_edges")
            self.schema["candidates"] = torch.from_numpy(candidates)
        self.settle_batch_size()

    def _read_recordings(self, fitted: Schema | None) -> Recordings:
        if self.path is None:
            raise InputError("Give the trajectories with --data.path: an .npz with 'states', or a long table.")
        if is_table(self.path):
            features = self.feature_columns
            if fitted and features is None and not all(name.isdigit() for name in fitted["features"]):
                features = fitted["features"]
            columns = readers.Columns(
                self.time_column, self.object_column, self.sequence_column, self.group_column, features
            )
            source = readers.from_table(self.path, self.table_format(), columns)
        else:
            source = readers.from_arrays(self.path, self.group_column)
        if len(source.object_names) < 2:
            raise InputError(f"{source.name} has one object, and edges need two. Check --data.object_column.")
        if not fitted:
            return source
        if len(source.feature_names) != len(fitted["features"]):
            raise InputError(
                f"{source.name} has {len(source.feature_names)} features, but the model was fitted to "
                f"{len(fitted['features'])}: {listing(fitted['features'])}. Give the same ones."
            )
        if sorted(source.feature_names) == sorted(fitted["features"]):
            order = [source.feature_names.index(name) for name in fitted["features"]]
            source.values, source.feature_names = source.values[:, order], fitted["features"]
        rates = source.frame_time, fitted["frame_time"]
        if all(rates) and not math.isclose(*rates, rel_tol=0.05):
            raise InputError(
                f"{source.name} has frames {source.frame_time:g} apart, but the model was fitted to frames "
                f"{fitted['frame_time']:g} apart. Resample it."
            )
        return source

    def _spans(self, source: Recordings, fitted: Schema | None) -> windows.Spans:
        lengths = source.lengths()
        if self.window is None:
            self.window = windows.default_window(lengths)
        if 0 < self.window < windows.SHORTEST_WINDOW:
            raise InputError(f"--data.window is {self.window}, but must be 0 or at least {windows.SHORTEST_WINDOW}.")
        if self.stride is not None and self.stride > self.window:
            raise InputError(f"--data.stride {self.stride} would skip frames. Keep it within --data.window.")
        groups = np.arange(len(lengths)) if source.groups is None else source.groups
        if self.is_new(fitted):
            spans = windows.whole_sequences(lengths, self.all_test(len(lengths)))
        elif self.window and source.groups is None and len(lengths) < windows.FEW_SEQUENCES:
            spans = windows.time_blocks(lengths, self.window, self.val_fraction, self.test_fraction)
        else:
            unit = "sequences" if source.groups is None else "groups"
            split = split_groups(groups, self.val_fraction, self.test_fraction, self.seed, unit)
            spans = windows.whole_sequences(lengths, split)
        return windows.cut(spans, self.window, self.stride or self.window) if self.window else spans

    def _positions(self, source: Recordings) -> list[int] | None:
        names = source.feature_names
        if self.position_features is None:
            return [index for index, name in enumerate(names) if loose(name) in ("x", "y", "z")] or None
        known = {str(index): index for index in range(len(names))} | {name: i for i, name in enumerate(names)}
        for feature in self.position_features:
            if str(feature) not in known or (isinstance(feature, int) and feature >= len(names)):
                raise InputError(
                    f"--data.position_features has {feature!r}, but {source.name} has {len(names)} features, "
                    f"counted from 0. {suggest(str(feature), names)}"
                )
        return sorted({item if isinstance(item, int) else known[item] for item in self.position_features})


def require_same_objects(data: WindowData, schema: Schema, option: str) -> None:
    if not data.has_fixed_roster():
        raise InputError(f"{option} needs the same objects throughout, but those of {data.source.name} come and go.")
    if data.source.object_names != schema["objects"]:
        raise InputError(
            f"{data.source.name} has the objects {listing(data.source.object_names, 5)}, but {option} ties the "
            f"model to {listing(schema['objects'], 5)}. Give the same ones."
        )


def _origin(values: NDArray) -> NDArray:
    """Return zero, or a first value for a feature that lies far from zero beside its spread."""
    known = np.ma.masked_invalid(values[:: max(1, len(values) // 100_000)])
    first = values[np.isfinite(values).argmax(axis=0), np.arange(values.shape[1])]
    return np.where(np.abs(first) > 30 * known.std(axis=0).filled(np.inf), first, 0.0)
