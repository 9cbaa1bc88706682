"""GPPVAE: a plain VAE first, then the Gaussian-process prior, by the default update or the published one."""

import dataclasses
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lsm.errors import InputError
from lsm.gppvae import prior
from lsm.gppvae.base_task import ViewTask, entropy
from lsm.gppvae.data import SampleData, Samples
from lsm.gppvae.kernels import Factor, FreeForm, KernelName, make_side, most_rank
from lsm.gppvae.objects import ObjectSums, Posterior, fit_factors, fit_weights
from lsm.options import Count, Fraction, NonNegative, Positive, Whole
from lsm.own_classes import OwnClass
from lsm.training.batches import Batch
from lsm.training.distributed import sum_in_place, whole_batch
from lsm.training.noise import RowNoise
from lsm.training.splits import SPLITS
from lsm.training.task import warm_then_decay

# The default ranks multiply to about this at most. The cost of the prior grows with its cube.
RANK_BUDGET = 2048
MIN_LATENT_NOISE = 1e-4
FIRST_SWEEPS = 5
# Pairs of opposite draws of the latents that show where a prediction is unsure.
DRAWS = 8


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class GPPVAE(ViewTask):
    """A VAE whose latents have a Gaussian-process prior over objects and views."""

    object_kernel: KernelName | OwnClass = "linear"
    """The kernel on the objects' features. Either kernel may be your own, by class_path."""
    view_kernel: Literal["linear", "rbf", "matern", "periodic", "free"] | OwnClass | None = None
    """The kernel on the views. By default RBF or periodic on one column, Matern on several, free-form if learned."""
    object_rank: Count | None = None
    """The size of an object's factor: its learned features, or the number of inducing points."""
    view_rank: Count | None = None
    """The size of a view's factor."""
    update_rule: Literal["stepwise", "published"] = "stepwise"
    """A step each batch on a bound, or the published single step an epoch on the exact gradient."""
    vae_epochs: Whole | None = None
    """Epochs as a plain VAE, at the start. By default a tenth of all."""
    gp_epochs: Whole = 0
    """Epochs after those in which only the prior learns. The rest train everything."""
    gp_learning_rate: Positive = 1e-2
    """The peak learning rate of the prior."""
    weight_decay: NonNegative = 0.0
    """AdamW's decay of the networks' weights."""
    predictive_share: Fraction = 0.4
    """Share of samples that the decoder must draw from the prior's leave-one-out prediction."""
    patience: Count | None = None
    """Stop after this many epochs without a better validation error."""

    def settle_options(self, data: SampleData) -> None:
        super().settle_options(data)
        objects, views = self.schema["object"], self.schema["view"]
        periodic = any((views["observed"] or {}).get("periods", ()))
        one_column = len((views["observed"] or {}).get("names", ())) == 1
        if self.view_kernel is None and one_column:
            self.view_kernel = "periodic" if periodic else "rbf"
        self.view_kernel = self.view_kernel or ("matern" if views["observed"] else "free")
        if self.view_kernel == "periodic" and not periodic:
            raise InputError("--model.view_kernel periodic needs numeric views and --data.view_period.")
        if self.view_kernel == "free" and views["observed"]:
            raise InputError("--model.view_kernel free needs learned views. Add --data.learn_view_features true.")
        self.view_rank = min(self.view_rank or (24 if one_column else 48), most_rank(views, self.view_kernel))
        self.object_rank = min(
            self.object_rank or min(48, RANK_BUDGET // self.view_rank), most_rank(objects, self.object_kernel)
        )
        if self.vae_epochs is None:
            self.vae_epochs = math.ceil(self.planned_epochs() / 10)
        assert self.latent_dim is not None
        rank = self.object_rank * self.view_rank
        needed = 80.0 * rank**2 + 12.0 * objects["count"] * self.view_rank * (self.latent_dim + self.view_rank)
        needed += 32.0 * len(data.split) * (rank + self.latent_dim) * (self.update_rule == "published")
        self.reserve(needed, "This prior", "Lower --model.object_rank or --model.view_rank.")

    def build(self) -> None:
        super().build()
        assert self.latent_dim is not None
        self.object_side = make_side(self.schema["object"], self.object_kernel, self.object_rank, "object_kernel")
        self.view_side = make_side(self.schema["view"], self.view_kernel, self.view_rank, "view_kernel")
        self.log_latent_noise = nn.Parameter(torch.tensor(math.log(0.3)))
        sizes = self.schema["object"]["count"], self.object_side.rank, self.view_side.rank, self.latent_dim
        # One from the training rows, for every held-out figure, and one from all rows, for queries.
        self.trained, self.complete = Posterior(*sizes), Posterior(*sizes)
        self.concluded = nn.Buffer(torch.tensor(False))
        # Free-form features of objects have a closed-form optimum, which the default update uses.
        self.solves_objects = isinstance(self.object_side, FreeForm) and self.update_rule == "stepwise"
        self.object_side.requires_grad_(not self.solves_objects)
        self.adopted: tuple[Tensor, Posterior] | None = None
        self.cache: Tensor | None = None  # The training rows' latent means and log deviations.
        self.streamed: ObjectSums | None = None  # The default update's sums so far this epoch.
        self.accumulated: list[Tensor] = []  # The published update's gradients and terms so far this epoch.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        networks = [*self.encoder_net.parameters(), *self.decoder_net.parameters()]
        kernels = [*self.object_side.parameters(), *self.view_side.parameters(), self.log_latent_noise]
        groups: list[dict[str, Any]] = [
            {"params": networks, "base_lr": self.learning_rate, "weight_decay": self.weight_decay},
            {"params": [self.log_noise], "base_lr": self.learning_rate},
            {"params": kernels, "base_lr": self.gp_learning_rate},
        ]
        # A shorter memory lets the steps shrink in time when the gradients suddenly grow.
        memory = 0.999 if self.update_rule == "published" else 0.99
        return torch.optim.AdamW(groups, betas=(0.9, memory), weight_decay=0, fused=True)

    def stage(self) -> str:
        assert self.vae_epochs is not None
        epoch = min(self.progress.epoch, self.planned_epochs() - 1)
        return "vae" if epoch < self.vae_epochs else "gp" if epoch < self.vae_epochs + self.gp_epochs else "joint"

    def latent_noise(self) -> Tensor:
        return MIN_LATENT_NOISE + self.log_latent_noise.exp()

    def factor(self, content: Samples) -> Tensor:
        objects = self.object_side(content.object, content.object_features)
        return prior.kronecker_rows(objects.rows, self.view_side(content.view, content.view_features).rows)

    # Once an epoch.

    def sum_objects(self, data: SampleData, *splits: str) -> ObjectSums:
        assert self.latent_dim is not None
        sums = ObjectSums.zeros(len(data.objects.names), self.view_side.rank, self.latent_dim, self.log_noise)
        for batch, mean, log_std in self.encodings(data, *splits):
            content = batch.content
            sums.add(content.object, self.view_side(content.view, content.view_features).rows, mean)
            if self.cache is not None:
                self.cache[batch.rows] = torch.cat([mean, log_std], dim=1)
        for part in sums:
            sum_in_place([part])
        return sums

    def object_factors(self, data: SampleData, count: int) -> Tensor:
        features = data.objects.features[:count].to(self.log_noise)
        return self.object_side(torch.arange(count, device=self.device), features).rows

    def refresh(self, data: SampleData, solve_objects: bool = True) -> None:
        assert self.vae_epochs is not None
        sums, noise = self.streamed or self.cache_latents(data), self.latent_noise()
        self.streamed = None
        factors, seen = self.object_factors(data, len(data.objects.names)), sums.seen()
        weights = fit_weights(sums, factors, noise)
        if self.solves_objects and solve_objects:
            for _ in range(FIRST_SWEEPS if self.progress.epoch == self.vae_epochs - 1 else 1):
                factors = fit_factors(sums, weights, noise, factors[seen])
                weights = fit_weights(sums, factors, noise)
            self.object_side.get_parameter("features").copy_(factors)
        if len(data.rows("context")):
            cache, self.cache = self.cache, None
            from_context = fit_factors(self.sum_objects(data, "context"), weights, noise, factors[seen])
            factors, self.cache = factors.where(seen[:, None], from_context.to(factors)), cache
        self.trained.store(factors, weights)

    def cache_latents(self, data: SampleData) -> ObjectSums:
        """Encode the training rows. Only the published update has to keep something for each."""
        if self.update_rule == "published":
            assert self.latent_dim is not None
            self.cache = self.log_noise.new_zeros(len(data.split), 2 * self.latent_dim)
        sums = self.sum_objects(data, "train")
        if self.cache is not None:
            sum_in_place([self.cache])
        return sums

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        self.concluded.fill_(False)
        self.streamed = self.streamed and ObjectSums(*(part.to(self.device) for part in self.streamed))
        if self.stage() != "vae" and self.progress.step == 0 and self.progress.batch == 0:
            self.refresh(self.data)
        if self.stage() != "vae" and self.update_rule == "published":
            self.compute_taylor(self.data)

    def compute_taylor(self, data: SampleData) -> None:
        """Linearise the prior at the cached latents, with the noise that this epoch's batches will draw."""
        if self.cache is None:
            self.cache_latents(data)
        assert self.cache is not None
        rows = data.rows("train")
        pairs = data.pairs(data.content.object[rows], data.content.view[rows])
        rows = rows.to(self.device)
        mean, log_std = self.cache[rows].chunk(2, dim=1)
        noise = RowNoise(self.seed, self.progress.epoch, rows, self.dtype).normal("latents", mean.shape[1])
        factor = self.factor(Batch(pairs, rows, len(rows), True).to(self.device, self.dtype).content)
        latents = mean + log_std.exp() * noise
        taylor = prior.taylor_coefficients(latents.double(), factor.double(), self.latent_noise().double())
        self.taylor = prior.Taylor(*(part.to(self.dtype) for part in taylor))
        self.taylor_rows = rows

    # Each batch.

    def train_on(self, batch: Batch[Samples]) -> None:
        stage, published = self.stage(), self.update_rule == "published"
        if stage != "vae" and published:
            self.accumulate(batch, self.published_terms(batch, stage))
            return
        terms = self.vae_terms(batch) if stage == "vae" else self.stepwise_terms(batch, stage)
        totals = self.backpropagate({name: term / batch.size for name, term in terms.items()})
        total_steps = self.planned_epochs() * self.schema["steps_per_epoch"]
        self.update(totals, 1.0 if published else warm_then_decay(self.progress.step, total_steps))

    def stepwise_terms(self, batch: Batch[Samples], stage: str) -> dict[str, Tensor]:
        """Return the negative ELBO with the weights' posterior held fixed, summed over the rows."""
        content, noise, alpha = batch.content, self.noise(batch), self.latent_noise()
        with torch.set_grad_enabled(stage == "joint"):
            mean, log_std = self.encode(content)
        objects = self.object_side(content.object, content.object_features).rows
        views = self.view_side(content.view, content.view_features).rows
        self.stream(batch, views.detach(), mean.detach())
        with torch.autocast(self.device.type, enabled=False):
            predicted, variance = prior.predict(self.trained.weights(), prior.kronecker_rows(objects, views))
        penalty = prior.bound(mean, predicted, variance, alpha).sum() + (2 * log_std).exp().sum() / (2 * alpha)
        terms = {"prior": penalty + self.trained.kl * len(mean) / self.schema["training_rows"]}
        if stage == "gp":
            return terms
        latents = mean + log_std.exp() * noise.normal("latents", mean.shape[1])
        if self.predictive_share:
            leverage = (variance / alpha).clamp(max=0.8)[:, None]
            left_out = ((predicted - leverage * mean) / (1 - leverage)).detach()
            latents = left_out.where(noise.uniform("predictive", 1) < self.predictive_share, latents)
        return {"reconstruction": self.reconstruction(latents, content), **terms, "entropy": -entropy(log_std)}

    def stream(self, batch: Batch[Samples], views: Tensor, latents: Tensor) -> None:
        """Add a batch to the sums for the next refresh, which then needs no pass of its own.

        Every process adds the whole batch, so that any of them can save the sums in mid-epoch.
        """
        if self.streamed is None:
            self.streamed = ObjectSums.zeros(self.schema["object"]["count"], views.shape[1], latents.shape[1], latents)
        self.streamed.add(*whole_batch([batch.content.object, views, latents], batch.size))

    def published_terms(self, batch: Batch[Samples], stage: str) -> dict[str, Tensor]:
        """Return the negative ELBO with the prior linearised, summed over the rows."""
        assert self.cache is not None
        content = batch.content
        mean, log_std = self.encode(content) if stage == "joint" else self.cache[batch.rows].chunk(2, dim=1)
        latents = mean + log_std.exp() * self.noise(batch).normal("latents", mean.shape[1])
        places = torch.searchsorted(self.taylor_rows, batch.rows)
        terms = {"prior": prior.linearised(self.taylor, places, latents, self.factor(content), self.latent_noise())}
        if stage == "gp":
            return terms
        return {"reconstruction": self.reconstruction(latents, content), **terms, "entropy": -entropy(log_std)}

    def accumulate(self, batch: Batch[Samples], terms: dict[str, Tensor]) -> None:
        totals = self.backpropagate({name: term / self.schema["training_rows"] for name, term in terms.items()})
        # They are kept apart from `grad`, which validation clears and checkpoints lack.
        parts = [*totals.values(), *(weight.grad for weight in self.parameters() if weight.grad is not None)]
        for part, earlier in zip(parts, self.accumulated, strict=False):
            part += earlier.to(part.device)
        self.accumulated = [] if batch.last else parts
        if batch.last:
            self.update(totals)

    def close_epoch(self) -> None:
        progress = self.progress
        waited = progress.epoch - max(progress.best_epoch, (self.vae_epochs or 0) + self.gp_epochs)
        no_better = self.figures.get("mse", -math.inf) >= progress.best_score
        progress.finished = self.patience is not None and no_better and waited >= self.patience

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint |= {"accumulated": self.accumulated, "streamed": self.streamed and list(self.streamed)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.accumulated = checkpoint["accumulated"]
        self.streamed = checkpoint["streamed"] and ObjectSums(*checkpoint["streamed"])

    # Prediction.

    def conclude(self, data: SampleData) -> None:
        if not self.trained.factors.any():
            # Training was stopped within its first epoch.
            self.streamed = None
            self.refresh(data, solve_objects=False)
        super().conclude(data)
        sums, noise = self.sum_objects(data, *SPLITS), self.latent_noise()
        factors = self.object_factors(data, len(data.objects.names))
        if not self.schema["object"]["observed"]:
            factors = self.trained.factors
        self.complete.store(factors, fit_weights(sums, factors, noise))
        self.concluded.fill_(True)

    def adopt(self, data: SampleData, all_rows: bool) -> None:
        posterior = self.complete if all_rows and self.concluded else self.trained
        factors: Tensor = posterior.factors
        count = len(data.objects.names)
        if count > len(factors):
            if self.schema["object"]["observed"]:
                new = self.object_factors(data, count)
            else:
                sums = self.sum_objects(data, *(SPLITS if all_rows else ["context"]))
                new = fit_factors(sums, posterior.weights(), self.latent_noise(), factors)
            factors = torch.cat([factors, new[len(factors) :].to(factors)])
        self.adopted = factors, posterior

    def predict_latents(self, pairs: Samples) -> tuple[Tensor, Tensor]:
        """Return the mean, (rows, latents), and the variance, (rows,), of the latents of unseen pairs."""
        factors, posterior = self.adopted or (self.trained.factors, self.trained)
        rows = factors[pairs.object]
        objects = Factor(rows, rows.square().sum(-1))
        if self.schema["object"]["observed"]:
            objects = self.object_side(pairs.object, pairs.object_features)
        views = self.view_side(pairs.view, pairs.view_features)
        factor = prior.kronecker_rows(objects.rows, views.rows)
        with torch.autocast(self.device.type, enabled=False):
            mean, variance = prior.predict(posterior.weights(), factor)
        missed = objects.diagonal * views.diagonal - factor.square().sum(-1)
        return mean, (variance + missed).clamp(min=0) + self.latent_noise()

    def predict_mean(self, pairs: Samples) -> Tensor:
        return self.restore(self.decode(self.predict_latents(pairs)[0], pairs))

    def predict_spread(self, pairs: Samples) -> tuple[Tensor, Tensor]:
        mean, variance = self.predict_latents(pairs)
        # The same draws for every row, so that a prediction does not depend on its place in a query.
        draws = RowNoise(0, 0, torch.arange(DRAWS, device=self.device), self.dtype).normal("draws", mean.shape[1])
        centre = self.restore(self.decode(mean, pairs))
        squares = torch.zeros_like(centre)
        for draw in torch.cat([draws, -draws]):
            squares += (self.restore(self.decode(mean + variance.sqrt()[:, None] * draw, pairs)) - centre).square()
        return centre, ((squares / (2 * DRAWS)).sqrt() / self.constant("spread")).to(self.dtype)

    def factors(self, data: SampleData) -> dict[str, Tensor]:
        assert self.adopted is not None
        views = torch.arange(len(data.views.names), device=self.device)
        return {"object": self.adopted[0], "view": self.view_side(views, data.views.features.to(self.log_noise)).rows}
