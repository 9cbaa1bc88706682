"""What GPPVAE and its baselines share: a VAE, and how predicted samples are scored."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lsm import networks
from lsm.gppvae import intervals
from lsm.gppvae.data import SampleData, Samples
from lsm.options import Count, Positive
from lsm.own_classes import OwnClass
from lsm.training.batches import Batch, Loader
from lsm.training.metrics import Means
from lsm.training.task import Task

DEFAULT_STEPS = 4000
LOG_STD_RANGE = (-10, 2)
CALIBRATION_VALUES = 2_000_000


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ViewTask(Task[Samples]):
    """Inside, samples are standardised. What is returned to a caller is in the data's units."""

    latent_dim: Count | None = None
    """Size of a sample's latent vector. By default 32, or fewer for short vectors."""
    channels: list[Count] | None = None
    """For images, the widths of the convolutions, each of which halves the image; [] for none."""
    hidden: list[Count] | None = None
    """Widths of the dense hidden layers."""
    encoder: OwnClass | None = None
    """Your own network from samples to latents, by class_path."""
    decoder: OwnClass | None = None
    """Your own network from latents to samples, by class_path."""
    noise_std: Positive = 0.25
    """The standard deviation of the likelihood, as a share of the data's own."""
    learn_noise: bool = False
    """Learn that standard deviation, starting from noise_std."""
    epochs: Count | None = None
    """The length of training, over which the stages and the learning rate are laid out."""
    learning_rate: Positive | None = None
    """The peak learning rate of the networks. By default 0.006, and less for deep or wide ones."""

    monitor = "mse"
    headline = ("train/loss", "val/mse")

    def predict_mean(self, pairs: Samples) -> Tensor:
        """Return samples predicted from objects and views alone."""
        raise NotImplementedError

    def refresh(self, data: SampleData) -> None:
        """Recompute, from the training rows, what predictions rest on."""
        raise NotImplementedError

    def adopt(self, data: SampleData, all_rows: bool) -> None:
        """Get ready to predict the objects of `data`, from its context rows or from all its rows."""

    def condition_size(self) -> int:
        return 0

    def settle_options(self, data: SampleData) -> None:
        shape = self.schema["shape"]
        if self.channels is None or len(shape) == 1:
            self.channels = networks.default_channels(shape)
        if self.hidden is None:
            self.hidden = [] if self.channels else [128]
        if self.latent_dim is None:
            self.latent_dim = min(32, math.prod(shape))
        if self.learning_rate is None:
            self.learning_rate = 0.006 if sum(self.channels) <= 128 else 0.003
        if self.epochs is None:
            self.epochs = min(200, max(5, math.ceil(DEFAULT_STEPS / data.steps_per_epoch())))
        assert data.batch_size is not None
        size = networks.BYTES_A_VALUE * data.batch_size * math.prod(shape)
        self.reserve(size, "A step", "Lower --data.batch_size, or give smaller samples.")
        self.schema["steps_per_epoch"] = data.steps_per_epoch()

    def build(self) -> None:
        assert self.channels is not None
        assert self.hidden is not None
        assert self.latent_dim is not None
        shape, conditions = self.schema["shape"], self.condition_size()
        # With gaps, the encoder also sees where they are.
        inputs = [*shape[:-1], shape[-1] * (1 + self.schema["gaps"])]
        self.encoder_net = networks.make_encoder(
            self.encoder, inputs, self.channels, self.hidden, 2 * self.latent_dim, conditions
        )
        self.decoder_net = networks.make_decoder(
            self.decoder, shape, self.channels, self.hidden, self.latent_dim + conditions
        )
        self.log_noise = nn.Parameter(torch.tensor(math.log(self.noise_std)), requires_grad=self.learn_noise)
        self.calibration, self.residual = intervals.Calibration(), nn.Buffer(torch.zeros(shape))
        self.means = Means(["mse", "crps", "coverage_90", "coverage_90_foreground"])

    def planned_epochs(self) -> int:
        assert self.epochs is not None
        return self.epochs

    def standardise(self, samples: Tensor) -> Tensor:
        mean, spread = (self.constant(name).to(samples.dtype) for name in ("mean", "spread"))
        return ((samples - mean) / spread).to(self.dtype)

    def restore(self, standardised: Tensor) -> Tensor:
        samples = standardised * self.constant("spread") + self.constant("mean")
        return samples.clamp(*self.schema["range"]) if samples.ndim == 4 else samples

    def encode(self, content: Samples) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation of each sample's latents."""
        standardised = self.standardise(content.samples)
        inputs = standardised.nan_to_num()
        if self.schema["gaps"]:
            inputs = torch.cat([inputs, standardised.isnan().to(inputs.dtype)], dim=-1)
        mean, log_std = self.encoder_net(inputs, *self.conditions(content)).chunk(2, dim=-1)
        # Latents that start out nearly free of noise are put to use sooner.
        return mean.to(self.dtype), (log_std.to(self.dtype) - 2).clamp(*LOG_STD_RANGE)

    def conditions(self, content: Samples) -> list[Tensor]:
        return []

    def decode(self, latents: Tensor, content: Samples) -> Tensor:
        return self.decoder_net(torch.cat([latents, *self.conditions(content)], dim=1)).to(self.dtype)

    def reconstruction(self, latents: Tensor, content: Samples) -> Tensor:
        """Return -log p(samples | latents), summed over the values that are present."""
        target = self.standardise(content.samples)
        known = target.isfinite()
        squares = ((self.decode(latents, content) - target.nan_to_num()) * known).square().sum()
        return squares / 2 * (-2 * self.log_noise).exp() + known.sum() * (self.log_noise + math.log(2 * math.pi) / 2)

    def vae_terms(self, batch: Batch[Samples]) -> dict[str, Tensor]:
        """Return the terms of a plain VAE's negative ELBO, summed over the rows."""
        mean, log_std = self.encode(batch.content)
        latents = mean + log_std.exp() * self.noise(batch).normal("latents", mean.shape[1])
        prior = (mean.square() + (2 * log_std).exp() + math.log(2 * math.pi)).sum() / 2
        return {
            "reconstruction": self.reconstruction(latents, batch.content),
            "prior": prior,
            "entropy": -entropy(log_std),
        }

    def encodings(self, data: SampleData, *splits: str) -> Iterator[tuple[Batch[Samples], Tensor, Tensor]]:
        """Encode this process's share of the rows of `splits`."""
        for batch in self.batches(
            Loader(data.fetch, [data.rows(split) for split in splits], data.evaluation_batch_size())
        ):
            yield batch, *self.encode(batch.content)

    def on_train_batch_end(self, outputs: object, batch: Batch[Samples], batch_idx: int) -> None:
        if batch.last:
            with torch.no_grad():
                self.refresh(self.data)

    def predict_spread(self, pairs: Samples) -> tuple[Tensor, Tensor]:
        """Return predicted samples, and a standardised measure of how unsure each value is."""
        mean = self.predict_mean(pairs)
        return mean, torch.zeros_like(mean, dtype=self.dtype)

    def predict(self, pairs: Samples) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of samples, from their objects and views alone."""
        mean, spread = self.predict_spread(pairs)
        return mean, self.calibration(spread.hypot(self.residual)) * self.constant("spread")

    def factors(self, data: SampleData) -> dict[str, Tensor]:
        """Return what the model has for each 'object' and each 'view' of `data`, if anything."""
        return {}

    def foreground(self, samples: Tensor) -> Tensor:
        if samples.ndim < 4:
            return torch.zeros_like(samples, dtype=torch.bool)
        return intervals.foreground(samples, self.constant("background"), self.schema["range"])

    def conclude(self, data: SampleData) -> None:
        """Calibrate the standard deviations, on the validation rows if there are any."""
        rows = data.rows("val" if len(data.rows("val")) else "train")
        rows = rows[:: 1 + len(rows) * math.prod(self.schema["shape"]) // CALIBRATION_VALUES]
        parts = []
        for batch in self.batches(Loader(data.fetch, [rows], data.evaluation_batch_size())):
            samples = batch.content.samples
            mean, spread = self.predict_spread(batch.content)
            error = ((mean - samples).abs() / self.constant("spread")).to(self.dtype)
            parts.append((spread, error, self.foreground(samples)))
        spread, error, foreground = map(torch.cat, zip(*parts, strict=True))
        if spread.ndim == 2 or not spread.any():
            # A table's columns differ in their noise, and a baseline knows no more than that.
            self.residual.copy_(error.square().nanmean(0).sqrt().nan_to_num(1.0))
        known = error.isfinite()
        if known.any():
            self.calibration.fit(spread.hypot(self.residual)[known], error[known], foreground[known])

    def score(self, batch: Batch[Samples], data: SampleData, split: str) -> None:
        samples = batch.content.samples
        known = samples.isfinite()
        if split == "val":
            self.means.update("mse", (self.predict_mean(batch.content) - samples).square(), known)
            return
        mean, deviation = self.predict(batch.content)
        covered = (mean - samples).abs() <= intervals.NORMAL_90 * deviation
        self.means.update("mse", (mean - samples).square(), known)
        self.means.update("crps", intervals.gaussian_crps(mean - samples, deviation), known)
        self.means.update("coverage_90", covered, known)
        self.means.update("coverage_90_foreground", covered, self.foreground(samples))


def entropy(log_std: Tensor) -> Tensor:
    return (log_std + math.log(2 * math.pi * math.e) / 2).sum()
