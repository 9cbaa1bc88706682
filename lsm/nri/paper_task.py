"""The published NRI: an amortised encoder, concrete samples and a loss over several steps."""

import dataclasses
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Buffer, Module
from torch.nn.functional import one_hot, pad

from lsm.errors import InputError
from lsm.nri import paper
from lsm.nri.base_task import EdgeTask
from lsm.nri.data import Tracks, WindowData
from lsm.options import Count, Positive, Whole
from lsm.own_classes import OwnClass, instantiate
from lsm.training.batches import Batch


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PaperNRI(EdgeTask):
    """Neural relational inference as in Kipf et al. (2018)."""

    encoder: Literal["mlp", "cnn"] | OwnClass = "mlp"
    """A perceptron over whole trajectories, convolutions over time with attention, or your own by class_path."""
    decoder: Literal["mlp", "rnn"] | OwnClass = "mlp"
    """The Markov decoder, the recurrent one, or your own by class_path."""
    encoder_width: Count = 256
    """Hidden units in the encoder's layers."""
    width: Count = 256
    """Hidden units in the decoder's layers."""
    silent_first_type: bool = False
    """Whether type 0 sends no message."""
    prediction_steps: Count = 10
    """Steps that the decoder runs on its own output between true states."""
    temperature: Positive = 0.5
    """The temperature of the concrete distribution."""
    noise_variance: Positive = 5e-5
    """The fixed variance of the likelihood, for features scaled to [-1, 1]."""
    learning_rate: Positive = 5e-4
    """Adam's learning rate at the start."""
    halving_epochs: Count = 200
    """The learning rate halves after this many epochs, again and again."""
    balancing_steps: Whole = 2000
    """Steps in which each sequence's edges are kept from all taking one type."""
    use_bfloat16: bool = True
    """Run the decoder's wide layers in bfloat16 if the processor has it. States stay in float32."""

    def settle_options(self, data: WindowData) -> None:
        self.epochs = self.epochs or 500
        size, job, fix = data.working_memory()
        self.reserve(size * max(1, self.width / 64), job, fix)
        if self.encoder == "cnn" and self.schema["frames"] < paper.Convolution.SHORTEST:
            raise InputError(f"--model.encoder cnn needs windows of at least {paper.Convolution.SHORTEST} frames.")

    def check_data(self, data: WindowData) -> None:
        if data.content.states.isnan().any():
            raise InputError(
                f"{data.source.name} has gaps or sequences of unequal length, which the published model cannot "
                "take. Use --config nri/default."
            )

    def build(self) -> None:
        super().build()
        low, high = self.schema["scaling"]["low"], self.schema["scaling"]["high"]
        self.centre = Buffer((high + low) / 2, persistent=False)
        self.half_range = Buffer(((high - low) / 2).where(high > low, 1), persistent=False)
        self.spread = Buffer(self.schema["scaling"]["spread"].clone(), persistent=False)
        self.balance = Buffer(torch.zeros(()))
        self.log_prior = Buffer(self.fixed_log_prior(), persistent=False)
        self.encoder_net, self.decoder_net = self.make_encoder(len(low)), self.make_decoder(len(low))

    def make_encoder(self, features: int) -> Module:
        frames, width = self.schema["frames"], self.encoder_width
        if isinstance(self.encoder, dict):
            return instantiate(self.encoder, "encoder", frames=frames, features=features, types=self.edge_types)
        if self.encoder == "cnn":
            return paper.Encoder(paper.Convolution(features, width), width, self.edge_types)
        return paper.Encoder(paper.WholeTrajectory(frames, features, width), width, self.edge_types)

    def make_decoder(self, features: int) -> paper.MarkovDecoder | paper.RecurrentDecoder:
        if isinstance(self.decoder, dict):
            return paper.MarkovDecoder(instantiate(self.decoder, "decoder", features=features, types=self.edge_types))
        sizes = features, self.width, self.edge_types, self.silent_first_type
        if self.decoder == "rnn":
            return paper.RecurrentDecoder(*sizes)
        return paper.MarkovDecoder(paper.MarkovChange(*sizes))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": self.parameters(), "base_lr": self.learning_rate}], fused=True)

    def stage(self) -> str:
        return "train"

    def scaled(self, states: Tensor) -> Tensor:
        return ((states - self.centre) / self.half_range).permute(2, 0, 1, 3)

    def edge_logits(self, scaled: Tensor) -> Tensor:
        frames, graph = self.schema["frames"], self.graph(len(scaled))
        standardised = scaled * self.half_range / self.spread
        # The encoder takes a fixed length: the latest frames, or what there is after zeros.
        latest = pad(standardised[:, :, -frames:], (0, 0, max(0, frames - scaled.shape[2]), 0))
        logits = self.encoder_net(latest, graph).to(scaled.dtype)
        # Batch normalisation would remove what all edges have in common. Without it, that part sends every
        # edge to one type before the decoder has learned to tell them apart.
        logits = logits - self.balance * (logits.mean(0) - self.log_prior)
        return (logits + logits[graph.reverse]) / 2 if self.symmetric else logits

    def fast_products(self) -> AbstractContextManager:
        if self.device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = any(value for name, value in torch.cpu.get_capabilities().items() if "bf16" in name)
        # Held-out figures are computed in full precision, so that they are the same on any machine.
        wanted = self.use_bfloat16 and self.training
        return torch.autocast(self.device.type, torch.bfloat16) if wanted and native else nullcontext()

    def losses(self, scaled: Tensor, logits: Tensor, edges: Tensor) -> dict[str, Tensor]:
        """Return the terms of each sequence's negative ELBO, in nats an object."""
        objects = len(scaled)
        with self.fast_products():
            predicted = self.decoder_net(scaled, edges, self.graph(objects), self.prediction_steps)
        nll = (predicted - scaled[:, :, 1:]).square() / (2 * self.noise_variance)
        nll = nll + math.log(2 * math.pi * self.noise_variance) / 2
        kl = paper.edge_kl(logits, self.log_prior) / (2 if self.symmetric else 1)
        return {"nll": nll.sum(dim=(0, 2, 3)) / objects, "kl": kl / objects}

    def train_on(self, batch: Batch[Tracks]) -> None:
        balance = min(1, 2 * max(0, self.balancing_steps - self.progress.step) / max(1, self.balancing_steps))
        self.balance.fill_(balance)
        scaled = self.scaled(self.data.observed(batch.content.states))
        logits, graph = self.edge_logits(scaled), self.graph(len(scaled))
        gumbel = self.noise(batch).gumbel("edges", len(graph), self.edge_types).transpose(0, 1)
        edges = ((logits + graph.tied(gumbel, self.symmetric)) / self.temperature).softmax(-1)
        terms = {name: term.sum() / batch.size for name, term in self.losses(scaled, logits, edges).items()}
        totals = self.backpropagate(terms)
        if balance == 1 and isinstance(self.encoder_net, paper.Encoder):
            # Balancing cancels these, so their gradient is rounding error, which Adam would magnify.
            for bias in self.encoder_net.common_biases():
                bias.grad = None
        self.update(totals, 0.5 ** (self.progress.epoch // self.halving_epochs))

    def discrete(self, logits: Tensor) -> Tensor:
        return one_hot(logits.argmax(-1), self.edge_types).to(logits.dtype)

    def edge_probability(self, states: Tensor) -> Tensor:
        return self.edge_logits(self.scaled(states)).softmax(-1)

    def assess(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scaled = self.scaled(states)
        logits = self.edge_logits(scaled)
        terms = self.losses(scaled, logits, self.discrete(logits))
        loss = terms["nll"] + terms["kl"]
        return logits.softmax(-1), loss, torch.ones_like(loss, dtype=torch.bool)

    def forecast(self, past: Tensor, horizon: int, edges: Tensor) -> Tensor:
        scaled = self.scaled(past)
        predicted = self.decoder_net.forecast(scaled, self.discrete(edges), self.graph(len(scaled)), horizon)
        return predicted.permute(1, 2, 0, 3) * self.half_range + self.centre
