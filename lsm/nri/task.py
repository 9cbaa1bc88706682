"""The default NRI: stochastic EM, in which the decoder itself judges the edges."""

import dataclasses
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from lsm.nri.base_task import EdgeTask
from lsm.nri.data import STEP_SIZE, Tracks, WindowData, require_same_objects
from lsm.nri.dynamics import Dynamics, Prediction, chosen_messages, negative_log_likelihood, recent_frames
from lsm.nri.forecast import roll_out
from lsm.nri.posterior import EdgePosterior, infer_edges, weigh
from lsm.options import Count, NonNegative, Positive, Several
from lsm.training.batches import Batch
from lsm.training.noise import RowNoise
from lsm.training.soap import Soap
from lsm.training.task import warm_then_decay

DEFAULT_STEPS = 3000
# Shares of training. Until the first, type 0 is silent, which keeps one type from taking every edge.
# From the second, the refinements come in: any earlier, they would explain away what edges should.
ALL_TYPES_FROM, REFINE_FROM, REFINE_OVER = 0.2, 0.3, 0.02
TRAINING_SWEEPS, FINAL_SWEEPS = 2, 6
# Edges times frames that pass through the networks at once, outside training.
CHUNK = 60_000
INTERVAL_SAMPLES = 50


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NRI(EdgeTask):
    """Neural relational inference with the edge posterior scored by the decoder."""

    shared_graph: bool = False
    """Whether all sequences have one graph."""
    silent_first_type: bool | None = None
    """Whether type 0 never sends a message. By default it may learn one, unless the graph is shared."""
    width: Several = 48
    """Hidden units of the message network. The objects' network has twice as many."""
    frames_per_step: Count | None = None
    """Random frames of each window that a step sees. By default 24, or fewer with many edges."""
    learning_rate: Positive = 0.01
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Decay of the weight matrices."""
    max_gradient_norm: Positive = 1.0
    """Gradients are clipped to this norm."""

    def settle_options(self, data: WindowData) -> None:
        assert data.batch_size is not None
        if self.silent_first_type is None:
            self.silent_first_type = self.shared_graph
        if self.frames_per_step is None:
            self.frames_per_step = min(24, max(12, STEP_SIZE // (data.edge_count() * data.batch_size)))
        if self.epochs is None:
            self.epochs = math.ceil(DEFAULT_STEPS / data.steps_per_epoch())
        self.schema["steps_per_epoch"] = data.steps_per_epoch()

    def check_data(self, data: WindowData) -> None:
        if self.shared_graph:
            require_same_objects(data, self.schema, "--model.shared_graph")

    def build(self) -> None:
        super().build()
        scaling, positions = self.schema["scaling"], self.schema["positions"]
        self.dynamics = Dynamics(scaling, positions, self.edge_types, self.width)
        # Trained alongside, as the baseline that shows what the edges add.
        self.edgeless = Dynamics(scaling, positions, 0, self.width)
        rows = len(self.graph(len(self.schema["objects"]))) if self.shared_graph else 1
        self.prior_logits = nn.Parameter(self.fixed_log_prior().repeat(rows, 1))

    def configure_optimizers(self) -> Soap:
        networks = [*self.dynamics.parameters(), *self.edgeless.parameters()]
        groups = [{"params": networks}, {"params": [self.prior_logits], "rotate": False}]
        return Soap(groups, self.learning_rate, self.weight_decay)

    def total_steps(self) -> int:
        return self.planned_epochs() * self.schema["steps_per_epoch"]

    def stage(self) -> str:
        return "find edges" if self.progress.step <= REFINE_FROM * self.total_steps() else "refine"

    def log_prior(self, edges: int, objects: int) -> Tensor:
        logits = self.prior_logits.expand(edges, -1)
        if self.symmetric and self.shared_graph:
            logits = (logits + logits[self.graph(objects).reverse]) / 2
        return logits.log_softmax(-1)

    def train_on(self, batch: Batch[Tracks]) -> None:
        done = self.progress.step / self.total_steps()
        self.dynamics.audible[0] = done >= ALL_TYPES_FROM and not self.silent_first_type
        for network in (self.dynamics, self.edgeless):
            network.refined.fill_(min(1.0, max(0.0, (done - REFINE_FROM) / REFINE_OVER)))
        learn_prior = self.shared_graph or (self.edge_prior is None and done >= REFINE_FROM)
        terms = self.loss_terms(self.data.observed(batch.content.states), self.noise(batch), learn_prior)
        totals = self.backpropagate({name: term / batch.size for name, term in terms.items()})
        for network in (self.dynamics, self.edgeless):
            nn.utils.clip_grad_norm_(network.parameters(), self.max_gradient_norm, foreach=True)
        self.update(totals, warm_then_decay(self.progress.step, self.total_steps()))

    def loss_terms(self, states: Tensor, noise: RowNoise, learn_prior: bool) -> dict[str, Tensor]:
        """Return terms summed over sequences, each in nats an object and frame."""
        assert self.frames_per_step is not None
        graph = self.graph(states.shape[2])
        seen = states.isfinite().all(-1)
        usable = (seen[:, :-2] & seen[:, 1:-1] & seen[:, 2:]).any(-1)
        priority = noise.uniform("frames", usable.shape[1]) + usable
        frames = 1 + priority.topk(min(self.frames_per_step, usable.shape[1])).indices
        recent, following = recent_frames(states, frames)

        prediction = self.dynamics(recent, graph)
        target, known = self.dynamics.target(prediction, recent[..., -1, :], following)
        posterior = self.infer(prediction, target, known, TRAINING_SWEEPS, noise.uniform("edges", len(graph)).T)
        error = target - chosen_messages(prediction, posterior.choice[:, :, None], graph)
        alone = self.edgeless(recent, graph)
        error_alone = self.edgeless.target(alone, recent[..., -1, :], following)[0]

        log_prior = self.log_prior(len(graph), graph.objects)[:, None]
        log_ratio = posterior.log_probability - (log_prior if learn_prior else log_prior.detach())
        terms = {
            "nll": negative_log_likelihood(error, prediction.log_scale) * known,
            "kl": posterior.log_probability.exp() * log_ratio / (2 if self.symmetric else 1),
            "nll_no_edges": negative_log_likelihood(error_alone, alone.log_scale) * known,
        }
        return {name: term.sum() / (graph.objects * frames.shape[1]) for name, term in terms.items()}

    def infer(
        self, prediction: Prediction, target: Tensor, known: Tensor, sweeps: int, uniform: Tensor | None = None
    ) -> EdgePosterior:
        graph = self.graph(len(target))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            evidence = weigh(target, prediction.messages, prediction.log_scale, known, graph)
            log_prior = self.log_prior(len(graph), graph.objects)
            return infer_edges(evidence, log_prior, graph, self.symmetric, sweeps, uniform)

    def assess(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        graph = self.graph(states.shape[2])
        frames = torch.arange(1, max(2, states.shape[1] - 1), device=states.device).expand(len(states), -1)
        recent, following = recent_frames(states, frames)
        chunks = recent.split(max(1, CHUNK // (len(graph) * max(1, len(states)))), dim=2)
        parts = zip(*(self.dynamics(chunk, graph) for chunk in chunks), strict=True)
        prediction = Prediction(*(torch.cat(part, dim=2) for part in parts))
        target, known = self.dynamics.target(prediction, recent[..., -1, :], following)
        log_prior = self.log_prior(len(graph), graph.objects)[:, None].expand(-1, len(states), -1)
        if self.shared_graph:
            log_probability, choice = log_prior, self.most_probable(log_prior)
        else:
            log_probability, choice = self.infer(prediction, target, known, FINAL_SWEEPS)
        error = target - chosen_messages(prediction, choice[:, :, None], graph)
        return log_probability.exp(), negative_log_likelihood(error, prediction.log_scale), known

    def most_probable(self, probability: Tensor) -> Tensor:
        return one_hot(probability.argmax(-1), self.edge_types).to(probability.dtype)

    def forecast(self, past: Tensor, horizon: int, edges: Tensor | None = None) -> Tensor:
        edges = self.assess(past)[0] if edges is None else edges
        return roll_out(self.dynamics, past, edges[:, :, None], self.graph(past.shape[2]), horizon)[0]

    def rival_forecasts(self, past: Tensor, horizon: int) -> dict[str, Tensor]:
        alone = roll_out(self.edgeless, past, None, self.graph(past.shape[2]), horizon)[0]
        return super().rival_forecasts(past, horizon) | {"no_edges": alone}
