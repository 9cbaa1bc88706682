"""A fitted NRI: edges, forecasts, and what they say."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lsm.errors import InputError
from lsm.fitted import Finding, Fitted, Picture
from lsm.io.outputs import Files
from lsm.memory import require_memory
from lsm.nri import metrics, plots
from lsm.nri.base_task import EdgeTask, forecast_starts
from lsm.nri.data import WindowData
from lsm.training.batches import Loader

STABILITY_WINDOWS, LEAST_STABILITY = 100, 0.6
RIVALS = {
    "no_edges": "the same model without edges",
    "constant_velocity": "constant velocity",
    "last_frame": "the last frame",
}


class FittedNRI(Fitted):
    task: EdgeTask
    title = "Who acts on whom"
    meanings = {  # noqa: RUF012
        "loss": "The model's loss on held-out sequences.",
        "forecast_horizon": "Frames ahead at which forecasts are scored.",
        "forecast_mse": "Mean squared error of the forecast at that frame, in the data's units.",
        "forecast_mse_scaled": "The same with each feature's training range scaled to [-1, 1].",
        **{f"forecast_mse_{name}": f"Baseline: {rival}." for name, rival in RIVALS.items()},
        "forecast_mse_edges_off": "Baseline: this very model, with its messages switched off.",
        "forecast_coverage_90": "Share of true values inside the forecast's 90% interval.",
        "edge_accuracy": "Share of edges with the true type, under the best naming of the types.",
        "edge_accuracy_majority": "Baseline: always the commonest type.",
        "edge_calibration_error": "Mean gap between the confidence in an edge's type and its accuracy.",
        "edge_auroc": "Area under the ROC curve for directed edges against their absence.",
        "edge_auroc_linear": "Baseline: a linear autoregression of order 1.",
        "edge_stability": "How far the two halves of a held-out window agree on its edges: 0 by chance, 1 at best.",
        "commonest_type_share": "Share of held-out edges that have the commonest inferred type.",
    }

    def edges(self, path: Any = None, **data: Any) -> pd.DataFrame:
        """Return a row for each window and ordered pair: its most probable type, and each probability."""
        loaded: Any = self.read(path=path, **data)
        return self._edge_table(loaded, *self._infer(loaded))

    def edge_probability(self, path: Any = None, **data: Any) -> NDArray:
        """Return probabilities shaped (windows, sender, receiver, types)."""
        loaded: Any = self.read(path=path, **data)
        return self._dense(loaded, *self._infer(loaded))

    def forecast(
        self, path: Any = None, horizon: int = 20, reinfer_every: int | None = None, intervals: bool = True, **data: Any
    ) -> dict[str, NDArray]:
        """Return the arrays of `forecast.npz`: `mean` is (sequences, horizon, objects, features)."""
        loaded: Any = self.read(path=path, **data)
        return self._forecast(loaded, horizon, reinfer_every, intervals)

    def results(
        self, data: WindowData, horizon: int | None = None, reinfer_every: int | None = None, intervals: bool = True
    ) -> Files:
        """Return the result files.

        Args:
            horizon: Also forecast this many frames after the last one of each sequence.
            reinfer_every: Infer the graph again after this many forecast frames, from the frames so far.
            intervals: Give the forecast its intervals, which take most of its time.
        """
        if horizon is None and reinfer_every is not None:
            raise InputError("--reinfer_every applies to a forecast. Give --horizon too.")
        files: Files = (
            {} if horizon is None else {"forecast.npz": self._forecast(data, horizon, reinfer_every, intervals)}
        )
        probability, met = self._infer(data)
        arrays = {"probability": self._dense(data, probability, met), **_labels(data, slice(None))}
        return {"edges.csv": self._edge_table(data, probability, met), "edges.npz": arrays, **files}

    @torch.no_grad()
    def _infer(self, data: WindowData, split: str | None = None) -> tuple[NDArray, NDArray]:
        """Return probabilities, (windows, edges, types), and whether each edge's ends ever met."""
        probability, met = [], []
        for batch in self.batches(data, split):
            states = data.observed(batch.content.states)
            probability.append(self.task.edge_probability(states).transpose(0, 1).float().cpu())
            met.append(self.task.met(states).T.cpu())
        return torch.cat(probability).numpy(), torch.cat(met).numpy()

    def _ends(self, data: WindowData) -> tuple[NDArray, NDArray]:
        graph = self.task.graph(data.roster.shape[1])
        return graph.sender.cpu().numpy(), graph.receiver.cpu().numpy()

    def _dense(self, data: WindowData, probability: NDArray, met: NDArray) -> NDArray:
        slots, types = data.roster.shape[1], probability.shape[-1]
        nothing = np.eye(types, dtype=np.float32)[0]
        dense = np.tile(nothing, (len(probability), slots, slots, 1))
        sender, receiver = self._ends(data)
        dense[:, sender, receiver] = np.where(met[..., None], probability, nothing)
        return dense

    def _edge_table(self, data: WindowData, probability: NDArray, met: NDArray) -> pd.DataFrame:
        window, edge = np.nonzero(met)
        sender, receiver = self._ends(data)
        order = np.lexsort([receiver[edge], sender[edge], window])
        window, edge = window[order], edge[order]
        labels = _labels(data, slice(None))
        table = {name: labels[name][window] for name in ("sequence", "start", "end", "split")}
        table["sender"], table["receiver"] = (labels["object"][window, end[edge]] for end in (sender, receiver))
        table["type"] = probability[window, edge].argmax(-1)
        return pd.DataFrame(table | {f"p{kind}": column for kind, column in enumerate(probability[window, edge].T)})

    @torch.no_grad()
    def _forecast(
        self, data: WindowData, horizon: int, reinfer_every: int | None, intervals: bool
    ) -> dict[str, NDArray]:
        if min(horizon, 1 if reinfer_every is None else reinfer_every) < 1:
            raise InputError("--horizon and --reinfer_every must be at least 1.")
        sequence = data.spans.sequence
        last = np.flatnonzero(np.append(sequence[1:] != sequence[:-1], True))
        frame_size = data.content.states[0, 0].numel()
        require_memory(40.0 * len(last) * horizon * frame_size, "This forecast", "Lower --horizon.")
        parts = []
        for rows in torch.from_numpy(last).split(data.evaluation_batch_size()):
            past = data.observed(data.fetch(rows).states).to(self.task.device, self.task.dtype)
            mean = self.task.predict(past, horizon, reinfer_every)
            margins = self.task.margins(past, horizon) if intervals else None
            parts.append([(mean + shift).cpu() for shift in (0, *(margins or ()))])
        arrays = (torch.cat(part).numpy() + np.array(self.task.schema["origin"]) for part in zip(*parts, strict=True))
        labels = _labels(data, last)
        return {
            **dict(zip(("mean", "lower", "upper"), arrays, strict=False)),
            "sequence": labels["sequence"],
            "object": labels["object"],
            "feature": np.array(self.task.schema["features"]),
        }

    def other_figures(self, data: WindowData) -> dict[str, float]:
        rows = data.rows("test")
        if not len(rows):
            return {}
        probability, met = self._infer(data, "test")
        figures = {"forecast_horizon": float(forecast_starts(data)[0])}
        if (needed := self.task.needed_widening(data, "test")) is not None and needed[-1].isfinite().any():
            figures["forecast_coverage_90"] = float((needed[-1] <= 1).sum() / needed[-1].isfinite().sum())
        if not met.any():
            return figures
        figures["commonest_type_share"] = float(np.bincount(probability.argmax(-1)[met]).max() / met.sum())
        figures |= self._stability(data)
        truth = data.fetch(rows).edges
        if truth is not None and self.task.silent_first_type:
            sender, receiver = self._ends(data)
            scores = {"edge_auroc": -probability[..., 0]}
            if getattr(self.task, "shared_graph", False):
                states = data.fetch(data.rows("train") if len(data.rows("train")) else rows).states
                scores["edge_auroc_linear"] = metrics.linear_influence(states.cpu().numpy())[sender, receiver]
            linked = truth.cpu().numpy()[:, sender, receiver] > 0
            figures |= {name: metrics.auroc(linked, score, met) for name, score in scores.items()}
        return figures

    def _stability(self, data: WindowData) -> dict[str, float]:
        """A fit that explains each stretch by other edges is sure of them, and wrong."""
        if not self.task.infers_from_any_frames():
            return {}
        halves = []
        rows = data.rows("test")[:STABILITY_WINDOWS]
        for batch in self.task.batches(Loader(data.fetch, [rows], data.evaluation_batch_size())):
            first, second = data.observed(batch.content.states).tensor_split(2, dim=1)
            both = self.task.met(first) & self.task.met(second)
            halves.append([self.task.edge_probability(half).argmax(-1)[both].cpu() for half in (first, second)])
        early, late = (torch.cat(half) for half in zip(*halves, strict=True))
        return {"edge_stability": metrics.cohens_kappa(early, late, self.task.edge_types)}

    @torch.no_grad()
    def pictures(self, data: WindowData, files: Files) -> list[Picture]:
        rows = data.rows("test") if len(data.rows("test")) else data.rows()
        crowd = data.fetch(rows[:200]).states.isfinite().flatten(1).sum(1)
        row = rows[int(crowd.argmax())][None]
        states, truth = data.fetch(row)
        used = data.roster[int(row)] >= 0
        names = files["edges.npz"]["object"][int(row), used].tolist()
        probability = files["edges.npz"]["probability"][int(row)][used][:, used]
        matrix = plots.edge_matrix(probability, names, None if truth is None else truth[0].cpu().numpy())

        horizon, (start, *_) = forecast_starts(data)
        forecast = self.task.predict(states[:, :start].to(self.task.device, self.task.dtype), horizon)
        path, axis_names = self._plane(states[0, :, used].cpu().numpy(), 0)
        ahead, _ = self._plane(forecast[0, :, used].cpu().numpy(), start)
        graph = plots.graph_over_tracks(path[: data.observed(states).shape[1]], probability, names, axis_names)
        return [
            Picture("edges", "The inferred edges of one window, held out if any is.", matrix),
            Picture(
                "graph",
                "Its tracks, with arrows from sender to receiver for the surest edges not of type 0.",
                graph,
                True,
            ),
            Picture(
                "forecast",
                "Its forecast, from earlier frames alone.",
                plots.forecast_against_truth(path, ahead, axis_names),
                True,
            ),
        ]

    def _plane(self, states: NDArray, first_frame: int) -> tuple[NDArray, list[str]]:
        """Return two coordinates to draw: the first two positions, or else time and one feature."""
        schema = self.task.schema
        states = states + np.array(schema["origin"])
        if len(shown := schema["positions"][:2]) == 2:
            return states[..., shown], [schema["features"][index] for index in shown]
        frames = np.broadcast_to(first_frame + np.arange(len(states))[:, None], states.shape[:2])
        return np.stack([frames, states[..., 0]], axis=-1), ["frame", schema["features"][0]]

    def verdict(self, figures: dict[str, float]) -> list[Finding]:
        findings = []
        if "edge_accuracy" in figures:
            accuracy, majority = figures["edge_accuracy"], figures["edge_accuracy_majority"]
            text = (
                f"{accuracy:.2%} of held-out edges have the true type; the commonest type alone gives {majority:.2%}."
            )
            findings.append(Finding(accuracy > (1 + majority) / 2, text))
        if (stability := figures.get("edge_stability")) is not None:
            text = f"A window's halves agree on its edges to {stability:.2f}, on a scale from chance, 0, to 1."
            text += " The graph changes within a window, or the edges are unreliable." * (stability < LEAST_STABILITY)
            findings.append(Finding(stability >= LEAST_STABILITY, text))
        if "forecast_mse" not in figures:
            return [*findings, Finding(False, "No held-out track is long enough to check a forecast against.")]
        error, horizon = figures["forecast_mse"], figures["forecast_horizon"]
        for name, rival in RIVALS.items():
            if other := figures.get(f"forecast_mse_{name}"):
                # On little data one network can beat another by luck, so the edges must also matter within it.
                other = min(other, figures.get("forecast_mse_edges_off") or other) if name == "no_edges" else other
                text = f"{horizon:.0f} frames ahead, the forecast has {error / other:.2g} times the error of {rival}."
                if name == "no_edges":
                    text += (
                        " The edges help."
                        if error < 0.9 * other
                        else " The edges add little: do not read much into them."
                    )
                findings.append(Finding(error < 0.9 * other, text))
        if figures.get("commonest_type_share", 0) > 0.995:
            findings.append(Finding(False, "Nearly every edge has one type, so the model found no structure."))
        return findings


def _labels(data: WindowData, windows: Any) -> dict[str, NDArray]:
    """Return what names each window: its sequence, first and last time, split, and objects by slot."""
    source, spans = data.source, data.spans
    start, end = spans.start, spans.stop - 1 - data.future_frames
    if source.frame_time:
        start, end = (source.first_times[spans.sequence] + source.frame_time * frame for frame in (start, end))
    labels = {
        "sequence": np.array(source.sequence_names)[spans.sequence],
        "start": start,
        "end": end,
        "split": data.split_names(),
        "object": np.array([*source.object_names, ""])[data.roster],
    }
    return {name: values[windows] for name, values in labels.items()}
