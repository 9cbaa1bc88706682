"""What the default and the published NRI share: the graph, and how both are scored."""

import dataclasses
import math

import torch
from torch import Tensor

from lsm.errors import InputError
from lsm.nri.data import MOST_TRUE_TYPES, Tracks, WindowData
from lsm.nri.graph import Graph
from lsm.nri.metrics import EdgeAgreement, simple_forecasts
from lsm.options import Count, Positive, Several
from lsm.training.batches import Batch, Loader
from lsm.training.metrics import Means
from lsm.training.task import Task

FORECASTS = ("", "_last_frame", "_constant_velocity", "_no_edges", "_edges_off")
# A long held-out window is forecast from up to this many starts.
MOST_STARTS = 8
# Intervals take many sampled paths, so they are checked on about this many edges times forecasts.
INTERVAL_BUDGET = 1500


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class EdgeTask(Task[Tracks]):
    """Methods take states shaped (sequences, frames, objects, features)."""

    edge_types: Several = 2
    """Kinds of edge, counting 'no interaction' if there is such a kind."""
    symmetric: bool = False
    """Whether an edge has the same type in both directions."""
    edge_prior: list[Positive] | None = None
    """The share of each type that you expect, such as [0.9, 0.1] for a sparse graph."""
    epochs: Count | None = None
    """The length of training, over which the stages and the learning rate are laid out."""

    monitor = "loss"
    headline = ("train/loss", "val/loss", "val/edge_accuracy")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.edge_prior is not None and len(self.edge_prior) != self.edge_types:
            raise InputError(f"--model.edge_prior needs {self.edge_types} shares, one for each of --model.edge_types.")
        self._graphs: dict[tuple[int, torch.device], Graph] = {}

    def assess(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return edge probabilities, (edges, sequences, types), and losses with the mask of those that count."""
        raise NotImplementedError

    def edge_probability(self, states: Tensor) -> Tensor:
        return self.assess(states)[0]

    def infers_from_any_frames(self) -> bool:
        """Say whether part of a window gives an estimate of its edges of its own."""
        return False

    def forecast(self, past: Tensor, horizon: int, edges: Tensor) -> Tensor:
        """Return the `horizon` frames after `past`, given edge probabilities."""
        raise NotImplementedError

    def predict(self, past: Tensor, horizon: int, reinfer_every: int | None = None) -> Tensor:
        """Forecast with edges inferred from `past` alone, and then from the forecast's own latest frames."""
        frames, ahead = past.shape[1], past[:, :0]
        while (left := horizon - ahead.shape[1]) > 0:
            latest = torch.cat([past, ahead], dim=1)[:, -frames:]
            steps = min(left, reinfer_every or left)
            ahead = torch.cat([ahead, self.forecast(latest, steps, self.edge_probability(latest))], dim=1)
        return ahead

    def margins(self, past: Tensor, horizon: int) -> tuple[Tensor, Tensor] | None:
        """Return what to add to a forecast for the ends of its 90% interval, if the model can tell."""
        return None

    def needed_widening(self, data: WindowData, split: str) -> Tensor | None:
        """Return the factor on `margins` that would just cover each true value, as (horizon, values)."""
        horizon, starts = forecast_starts(data)
        rows, objects = data.rows(split), data.roster.shape[1]
        affordable = max(1, INTERVAL_BUDGET // len(self.graph(objects)))
        needed = []
        for start in starts[: -(-affordable // max(1, len(rows)))]:
            for batch in self.batches(Loader(data.fetch, [rows[:affordable]], data.evaluation_batch_size())):
                past, truth = batch.content.states[:, :start], batch.content.states[:, start : start + horizon]
                if (margins := self.margins(past, horizon)) is None:
                    return None
                error = truth - self.predict(past, horizon)
                # A feature that never moves has no interval to miss.
                ratio = (error / torch.where(error < 0, *margins)).where(margins[1] > 0, math.nan)
                needed.append(ratio.transpose(0, 1).flatten(1))
        return torch.cat(needed, dim=1) if needed else None

    def rival_forecasts(self, past: Tensor, horizon: int) -> dict[str, Tensor]:
        return simple_forecasts(past, horizon)

    def build(self) -> None:
        errors = [f"forecast_mse{suffix}" for suffix in FORECASTS]
        self.means = Means(["loss", *errors, "forecast_mse_scaled"])
        self.agreement = EdgeAgreement(self.edge_types, MOST_TRUE_TYPES)

    def planned_epochs(self) -> int:
        assert self.epochs is not None
        return self.epochs

    def fixed_log_prior(self) -> Tensor:
        shares = torch.tensor(self.edge_prior or [1.0] * self.edge_types)
        return (shares / shares.sum()).log()

    def graph(self, objects: int) -> Graph:
        if (objects, self.device) not in self._graphs:
            candidates = self.schema["candidates"]
            if candidates is not None and self.symmetric:
                candidates = torch.cat([candidates, candidates.flip(1)]).unique(dim=0)
            with torch.inference_mode(False):
                self._graphs[objects, self.device] = Graph(objects, candidates, self.device)
        return self._graphs[objects, self.device]

    def met(self, states: Tensor) -> Tensor:
        """Return whether the two ends of an edge were ever seen together, as (edges, sequences)."""
        graph, seen = self.graph(states.shape[2]), states.isfinite().all(-1).permute(2, 0, 1)
        return (graph.senders(seen) & graph.receivers(seen)).any(-1)

    def score(self, batch: Batch[Tracks], data: WindowData, split: str) -> None:
        states, truth = batch.content
        observed = data.observed(states)
        graph = self.graph(states.shape[2])
        probability, losses, counted = self.assess(observed)
        self.means.update("loss", losses, counted)
        if truth is not None:
            self.agreement.update(probability, truth[:, graph.sender, graph.receiver].T, self.met(observed))
        if split == "test":
            horizon, starts = forecast_starts(data)
            for start in starts:
                self.score_forecast(states[:, :start], states[:, start + horizon - 1], horizon)

    def score_forecast(self, past: Tensor, truth: Tensor, horizon: int) -> None:
        rivals = {f"_{name}": value for name, value in self.rival_forecasts(past, horizon).items()}
        errors = {
            name: (value[:, -1] - truth).square() for name, value in {"": self.predict(past, horizon), **rivals}.items()
        }
        # All are scored on the same values: those that the data, and not a model's output, makes known.
        known = errors["_constant_velocity"].isfinite().all(-1, keepdim=True)
        for name, error in errors.items():
            self.means.update(f"forecast_mse{name}", error, known)
        half_range = (self.schema["scaling"]["high"] - self.schema["scaling"]["low"]).to(truth) / 2
        self.means.update("forecast_mse_scaled", errors[""] / half_range.where(half_range > 0, math.inf) ** 2, known)


def forecast_starts(data: WindowData) -> tuple[int, list[int]]:
    """Return the horizon that held-out forecasts have, and the number of frames before each."""
    frames = data.content.states.shape[1]
    if data.future_frames:
        return data.future_frames, [frames - data.future_frames]
    horizon = min(data.horizon, frames // 2)
    step = max(horizon, (frames // 2 - horizon) // (MOST_STARTS - 1))
    return horizon, list(range(frames - horizon, frames // 2 - 1, -step))[:MOST_STARTS]
