"""The default NRI: stochastic EM, in which the decoder judges the edges, and then a forecaster on those edges.

The judge fits single steps and shrugs off the rare hard ones, which is right for telling edges apart. A
forecast's error is made of just those steps, so a second network of the same form learns whole paths.
"""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from lsm.errors import InputError
from lsm.nri.base_task import EdgeTask, forecast_starts
from lsm.nri.data import STEP_SIZE, Tracks, WindowData, require_same_objects
from lsm.nri.dynamics import Dynamics, Prediction, chosen_messages, negative_log_likelihood, recent_frames
from lsm.nri.forecast import Disturbance, path_loss, roll_out, student_t
from lsm.nri.posterior import EdgePosterior, infer_edges, weigh
from lsm.options import Count, Positive, Several, Whole
from lsm.training.batches import Batch, Loader
from lsm.training.distributed import sum_in_place
from lsm.training.metrics import Means
from lsm.training.noise import RowNoise
from lsm.training.soap import Soap
from lsm.training.task import warm_then_decay

# Shares of the judge's training. At first every edge has the prior's mixture, so that messages learn the
# average force. Type 0 stays silent for longer, which keeps one type from taking every edge. The
# refinements come last: any earlier, they would explain away what edges should.
INFER_FROM, ALL_TYPES_FROM, REFINE_FROM, REFINE_OVER = 0.03, 0.2, 0.3, 0.02
TRAINING_SWEEPS, FINAL_SWEEPS = 2, 5
# Edges times frames that pass through the networks at once, outside training.
CHUNK = 60_000
INTERVAL_PATHS = 32
LONGEST_BRIDGE = 4
# Path losses shrink by decades as training goes on. A limit this low makes all gradients of one size.
PATH_GRADIENT_NORM = 0.01
PATH_NETWORKS = ("forecaster", "edgeless")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NRI(EdgeTask):
    """Neural relational inference with the edge posterior scored by the decoder."""

    shared_graph: bool = False
    """Whether all sequences have one graph."""
    silent_first_type: bool | None = None
    """Whether type 0 never sends a message. By default it may learn one, unless the graph is shared."""
    edge_steps: Count = 2500
    """Without epochs: the judge trains for about this many steps."""
    forecast_steps: Whole = 2500
    """Without epochs: the forecaster then trains for about this many."""
    forecast_epochs: Whole | None = None
    """How many of the epochs, at the end, train the forecaster. By default in the ratio of those steps."""
    prediction_steps: Count = 10
    """Steps that the forecaster runs on its own output in training."""
    width: Several = 48
    """Hidden units of the message network. The objects' network has twice as many."""
    frames_per_step: Count | None = None
    """Frames of each window that a step predicts. By default 24, or fewer with many edges."""
    learning_rate: Positive = 0.01
    """The peak learning rate."""
    max_gradient_norm: Positive = 1.0
    """The judge's gradients are clipped to this norm."""

    def check_data(self, data: WindowData) -> None:
        if self.shared_graph:
            require_same_objects(data, self.schema, "--model.shared_graph")

    def settle_options(self, data: WindowData) -> None:
        assert data.batch_size is not None
        self.reserve(*data.working_memory())
        if self.silent_first_type is None:
            self.silent_first_type = self.shared_graph
        affordable, per_epoch = STEP_SIZE // (data.edge_count() * data.batch_size), data.steps_per_epoch()
        if self.frames_per_step is None:
            self.frames_per_step = min(24, max(12, affordable))
        # A path's steps come one after another, so with few edges more of them cost little.
        self.schema["path_frames"] = max(self.frames_per_step, min(48, affordable))
        if self.epochs is None:
            if self.forecast_epochs is None:
                self.forecast_epochs = math.ceil(self.forecast_steps / per_epoch)
            self.epochs = math.ceil(self.edge_steps / per_epoch) + self.forecast_epochs
        elif self.forecast_epochs is None:
            self.forecast_epochs = self.epochs * self.forecast_steps // (self.edge_steps + self.forecast_steps)
        if self.forecast_epochs >= self.epochs:
            raise InputError(f"--model.forecast_epochs must be below --model.epochs, which is {self.epochs}.")
        self.schema |= {"steps_per_epoch": data.steps_per_epoch(), "horizon": forecast_starts(data)[0]}

    def build(self) -> None:
        super().build()
        assert self.forecast_epochs is not None
        self.edge_epochs = self.planned_epochs() - self.forecast_epochs
        # The last of them has no edges: it is the baseline that shows what they add.
        self.judge, self.forecaster, self.edgeless = (
            Dynamics(self.schema["scaling"], self.schema["positions"], types, self.width)
            for types in (self.edge_types, self.edge_types, 0)
        )
        self.forecaster.audible[0] = not self.silent_first_type
        rows = len(self.graph(len(self.schema["objects"]))) if self.shared_graph else 1
        self.prior_logits = nn.Parameter(self.fixed_log_prior().repeat(rows, 1))
        self.best_judge = nn.Buffer(nn.utils.parameters_to_vector(self.judge_state()).detach())
        # Those two as they were when best on validation data. An overfitted baseline would flatter the edges.
        self.best = nn.ModuleDict({name: copy.deepcopy(getattr(self, name)) for name in PATH_NETWORKS})
        self.best.requires_grad_(False)
        self.best_losses = nn.Buffer(torch.full((len(PATH_NETWORKS),), math.inf))
        self.forecaster_is_better = nn.Buffer(torch.tensor(False))
        self.widening = nn.Buffer(torch.ones(self.schema["horizon"]))
        self.path_means = Means([f"path_loss_{name}" for name in ("judge", *PATH_NETWORKS)])
        # The judge is fixed while the forecaster trains, so what it infers is kept.
        self.training_edges: Tensor | None = None
        self.validation_edges: dict[tuple[int, ...], Tensor] = {}

    def judge_state(self) -> list[Tensor]:
        return [*self.judge.parameters(), self.judge.audible, self.judge.refined, self.prior_logits]

    def configure_optimizers(self) -> Soap:
        networks = [*self.judge.parameters(), *self.forecaster.parameters(), *self.edgeless.parameters()]
        return Soap([{"params": networks}, {"params": [self.prior_logits], "rotate": False}], self.learning_rate)

    def stage(self) -> str:
        return "forecast" if self.forecast_epochs and self.progress.epoch >= self.edge_epochs else "edges"

    def train_on(self, batch: Batch[Tracks]) -> None:
        states, per_epoch = self.data.observed(batch.content.states), self.schema["steps_per_epoch"]
        if self.stage() == "edges":
            step, steps = self.progress.step, self.edge_epochs * per_epoch
            terms = self.edge_terms(states, self.noise(batch), step / steps)
            limits = {self.judge: self.max_gradient_norm}
        else:
            step, steps = self.progress.step - self.edge_epochs * per_epoch, self.forecast_epochs * per_epoch
            terms = self.path_terms(states, self.noise(batch), step / steps)
            limits = dict.fromkeys((self.forecaster, self.edgeless), PATH_GRADIENT_NORM)
        totals = self.backpropagate({name: term / batch.size for name, term in terms.items()})
        for network, limit in limits.items():
            nn.utils.clip_grad_norm_(network.parameters(), limit, foreach=True)
        self.update(totals, warm_then_decay(step, steps))

    # The judge.

    def log_prior(self, objects: int) -> Tensor:
        graph = self.graph(objects)
        logits = self.prior_logits.expand(len(graph), -1)
        if self.symmetric and self.shared_graph:
            logits = (logits + logits[graph.reverse]) / 2
        return logits.log_softmax(-1)

    def edge_terms(self, states: Tensor, noise: RowNoise, done: float) -> dict[str, Tensor]:
        """Return the negative ELBO's terms, summed over sequences, in nats an object and frame."""
        assert self.frames_per_step is not None
        self.judge.audible[0].fill_(done >= ALL_TYPES_FROM and not self.silent_first_type)
        self.judge.refined.fill_(min(1.0, max(0.0, (done - REFINE_FROM) / REFINE_OVER)))
        graph, frames = self.graph(states.shape[2]), random_starts(states, noise, self.frames_per_step, 1)
        recent, following = recent_frames(states, frames)
        prediction = self.judge(recent, graph)
        target, known = self.judge.target(prediction, recent[..., -1, :], following)

        log_prior = self.log_prior(graph.objects)[:, None].expand(-1, len(states), -1)
        if done < INFER_FROM:
            posterior = EdgePosterior(log_prior.detach(), log_prior.detach().exp())
        else:
            posterior = self.infer(prediction, target, known, TRAINING_SWEEPS, noise.uniform("edges", len(graph)).T)
        if done < (INFER_FROM if self.shared_graph else REFINE_FROM if self.edge_prior is None else math.inf):
            log_prior = log_prior.detach()
        error = target - chosen_messages(prediction, posterior.choice[:, :, None], graph)
        divergence = posterior.log_probability.exp() * (posterior.log_probability - log_prior)
        terms = {
            "nll": negative_log_likelihood(error, prediction.log_scale) * known,
            "kl": divergence / (2 if self.symmetric else 1),
        }
        return {name: term.sum() / (graph.objects * frames.shape[1]) for name, term in terms.items()}

    def infer(
        self, prediction: Prediction, target: Tensor, known: Tensor, sweeps: int, uniform: Tensor | None = None
    ) -> EdgePosterior:
        graph = self.graph(len(target))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            evidence = weigh(target, prediction.messages, prediction.log_scale, known, graph)
            return infer_edges(evidence, self.log_prior(graph.objects), graph, self.symmetric, sweeps, uniform)

    def assess(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        graph = self.graph(states.shape[2])
        frames = torch.arange(1, max(2, states.shape[1] - 1), device=states.device).expand(len(states), -1)
        recent, following = recent_frames(states, frames)
        chunks = recent.split(max(1, CHUNK // (len(graph) * max(1, len(states)))), dim=2)
        parts = zip(*(self.judge(chunk, graph) for chunk in chunks), strict=True)
        prediction = Prediction(*(torch.cat(part, dim=2) for part in parts))
        target, known = self.judge.target(prediction, recent[..., -1, :], following)
        if self.shared_graph:
            probability = self.edge_probability(states)
            choice = one_hot(probability.argmax(-1), self.edge_types).to(probability)
        else:
            log_probability, choice = self.infer(prediction, target, known, FINAL_SWEEPS)
            probability = log_probability.exp()
        error = target - chosen_messages(prediction, choice[:, :, None], graph)
        return probability, negative_log_likelihood(error, prediction.log_scale), known

    def infers_from_any_frames(self) -> bool:
        return not self.shared_graph

    def edge_probability(self, states: Tensor) -> Tensor:
        if self.shared_graph:
            return self.log_prior(states.shape[2]).exp()[:, None].expand(-1, len(states), -1)
        return super().edge_probability(states)

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        progress, stage = self.progress, self.stage()
        super().on_train_epoch_end()
        if stage == "edges" and progress.batch == 0 and progress.best_epoch in (-1, progress.epoch - 1):
            self.best_judge.copy_(nn.utils.parameters_to_vector(self.judge_state()))
        if self.stage() != stage:
            state = self.judge_state()
            for tensor, best in zip(state, self.best_judge.split([part.numel() for part in state]), strict=True):
                tensor.copy_(best.view_as(tensor))
            # From here on the loss is another, and cannot be compared with the best so far.
            progress.best_score = math.inf

    # The forecaster.

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        if self.stage() == "edges" or self.training_edges is not None:
            return
        data = self.data
        edges = self.prior_logits.new_zeros(len(data.split), len(self.graph(data.roster.shape[1])), self.edge_types)
        for batch in self.batches(Loader(data.fetch, [data.rows("train")], data.evaluation_batch_size())):
            edges[batch.rows] = self.edge_probability(data.observed(batch.content.states)).transpose(0, 1)
        sum_in_place([edges])
        self.training_edges = edges

    def path_terms(self, states: Tensor, noise: RowNoise, done: float) -> dict[str, Tensor]:
        """Return the mean path losses, summed over sequences. The paths grow over the stage's first quarter."""
        assert self.training_edges is not None
        steps = max(1, min(self.prediction_steps, round(4 * done * self.prediction_steps), states.shape[1] - 2))
        starts = random_starts(states, noise, max(1, self.schema["path_frames"] // steps), steps)
        edges = self.training_edges[noise.rows % len(self.training_edges)].transpose(0, 1)[:, :, None]
        terms, graph = {}, self.graph(states.shape[2])
        for name, network, given in (("path", self.forecaster, edges), ("path_no_edges", self.edgeless, None)):
            losses = path_loss(roll_out(network, states, starts, given, graph, steps), states, starts, network.spread)[
                0
            ]
            terms[name] = losses.sum() / math.prod(losses.shape[1:])
        return terms

    def score(self, batch: Batch[Tracks], data: WindowData, split: str) -> None:
        if split == "test" or self.stage() == "edges":
            super().score(batch, data, split)
            return
        states, (horizon, starts) = batch.content.states, forecast_starts(data)
        for start in starts:
            key = (start, *batch.rows.tolist())
            if key not in self.validation_edges:
                self.validation_edges[key] = self.edge_probability(states[:, :start])
            for name in self.path_means.names:
                network = getattr(self, name.removeprefix("path_loss_"))
                edges = self.validation_edges[key][:, :, None] if network.types else None
                paths = self.paths(network, states[:, :start], horizon, edges)
                last = torch.full((len(states), 1), start - 1, device=states.device)
                self.path_means.update(name, *path_loss(paths, states, last, network.spread))

    def collect_figures(self) -> dict[str, float]:
        figures = super().collect_figures()
        if "path_loss_judge" in figures:
            figures["loss"] = min(
                figures["path_loss_judge"], figures["path_loss_forecaster"], float(self.best_losses[0])
            )
        return figures

    def close_epoch(self) -> None:
        validates = len(self.data.rows("val")) > 0
        if self.stage() == "edges" or (validates and not self.figures):
            return
        # With nothing to validate on, the latest count as the best.
        for index, name in enumerate(PATH_NETWORKS):
            if (loss := self.figures.get(f"path_loss_{name}", 0.0)) <= self.best_losses[index]:
                self.best[name].load_state_dict(getattr(self, name).state_dict())
                self.best_losses[index] = loss
                # This makes the epoch the best one, even if only the baseline has gained.
                self.progress.best_score = math.inf
        self.forecaster_is_better.fill_(self.best_losses[0] < self.figures.get("path_loss_judge", math.inf))

    def paths(
        self, network: Any, past: Tensor, horizon: int, edges: Tensor | None, disturb: Disturbance | None = None
    ) -> Tensor:
        # Where objects come and go, one that is missing has more likely left than slipped out of sight.
        gaps = self.schema["objects"] is not None and bool(past[:, -2:].isnan().any())
        bridge = min(LONGEST_BRIDGE, past.shape[1] - 1) if gaps else 0
        starts = torch.full((len(past), 1 if edges is None else edges.shape[2]), past.shape[1] - 1, device=past.device)
        return roll_out(network, past, starts, edges, self.graph(past.shape[2]), horizon, bridge, disturb)

    def best_network(self) -> Any:
        return self.best["forecaster"] if self.forecaster_is_better else self.judge

    def forecast(self, past: Tensor, horizon: int, edges: Tensor) -> Tensor:
        return self.paths(self.best_network(), past, horizon, edges[:, :, None])[:, 0]

    def rival_forecasts(self, past: Tensor, horizon: int) -> dict[str, Tensor]:
        rivals = super().rival_forecasts(past, horizon)
        if self.best_losses.isfinite().all():
            rivals["no_edges"] = self.paths(self.best["edgeless"], past, horizon, None)[:, 0]
            rivals["edges_off"] = self.paths(self.best_network(), past, horizon, None)[:, 0]
        return rivals

    def margins(self, past: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
        """Sample edges from their posterior, and paths with the judge's noise."""
        graph = self.graph(past.shape[2])
        # The same draws for every sequence, so that its interval does not depend on its place in a file.
        noise = RowNoise(self.seed, 0, torch.arange(INTERVAL_PATHS, device=self.device), self.dtype)
        gumbel = noise.gumbel("edges", len(graph), self.edge_types).transpose(0, 1)
        drawn = (self.edge_probability(past).log()[:, :, None] + graph.tied(gumbel, self.symmetric)[:, None]).argmax(-1)

        def disturb(recent: Tensor, step: int) -> Tensor:
            scale = self.judge(recent, graph).log_scale.exp()
            return scale * student_t(noise, f"step {step}", graph.objects, 1, scale.shape[-1]).permute(1, 2, 0, 3)

        paths = self.paths(
            self.best_network(), past, horizon, one_hot(drawn, self.edge_types).to(past), disturb=disturb
        )
        low, middle, high = paths.quantile(past.new_tensor([0.05, 0.5, 0.95]), dim=1)
        widening = self.widening[torch.arange(horizon).clamp(max=len(self.widening) - 1)][:, None, None]
        return (low - middle) * widening, (high - middle) * widening

    def conclude(self, data: WindowData) -> None:
        """Scale the intervals so that they hold on validation data: sampled noise misses the model's own errors."""
        self.widening.fill_(1)
        needed = self.needed_widening(data, "val")
        if needed is not None and needed.numel():
            self.widening.copy_(needed.nanquantile(0.9, dim=1).nan_to_num(1.0, 1.0))


def random_starts(states: Tensor, noise: RowNoise, count: int, steps: int) -> Tensor:
    """Draw distinct frames with one before them and `steps` after, preferring those that have an object."""
    seen = states.isfinite().all(-1)
    usable = (seen[:, :-2] & seen[:, 1:-1] & seen[:, 2:]).any(-1)[:, : states.shape[1] - 1 - steps]
    return 1 + (noise.uniform("frames", usable.shape[1]) + usable).topk(min(count, usable.shape[1])).indices
