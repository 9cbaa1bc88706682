"""The linear cLVM. An epoch is one pass of EM: each batch adds its statistics, and the last one steps."""

import dataclasses
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lsm.clvm import linear, priors, start
from lsm.clvm.acceleration import Squarem
from lsm.clvm.base_task import ContrastTask, Explanation
from lsm.clvm.data import PairedData
from lsm.clvm.linear import Parameters, Statistics
from lsm.clvm.rows import Rows
from lsm.errors import InputError
from lsm.options import Count, NonNegative, Positive
from lsm.training.batches import Batch, Loader
from lsm.training.distributed import sum_in_place
from lsm.training.metrics import Means

# The floor of the noise's variance, as a share of the data's. A variance for each feature needs a higher
# one, or a duplicated column would take a factor for itself.
LEAST_NOISE, LEAST_FEATURE_NOISE = 1e-6, 1e-2
# The share of test values that are hidden, to score imputation.
HIDDEN_SHARE = 0.1
# A factor is in use if its variance is above this share of the noise's.
LEAST_SIGNAL = 0.01
FIGURES = (
    "log_likelihood",
    "log_likelihood_pca",
    "log_likelihood_independent",
    "imputation_mse",
    "imputation_mse_mean",
)


class Estimate(nn.Module):
    """One set of parameters, kept as the single vector that SQUAREM moves."""

    def __init__(self, features: int, factors: int, posterior: bool) -> None:
        super().__init__()
        self.shapes = [(features, factors), (features, 2), (features,), (features * posterior, factors, factors)]
        self.vector = nn.Parameter(torch.zeros(sum(map(math.prod, self.shapes)), dtype=torch.float64))

    def unpack(self, vector: Tensor | None = None) -> Parameters:
        parts = (self.vector.data if vector is None else vector).split([math.prod(shape) for shape in self.shapes])
        return Parameters(*(part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)))

    def store(self, parameters: Parameters) -> None:
        self.vector.data.copy_(pack(parameters))


def pack(parameters: Parameters) -> Tensor:
    return torch.cat([part.flatten() for part in parameters])


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LinearCLVM(ContrastTask):
    """The linear contrastive latent variable model of Severson, Ghosh and Ng (2019), and its variants."""

    noise_per_feature: bool | None = None
    """Give each feature a noise variance of its own. By default yes, if the features are standardised."""
    robust: bool = False
    """Student-t noise, which gives each row a weight and outliers little."""
    degrees_of_freedom: Positive = 4.0
    """Of that Student-t. Fewer mean heavier tails."""
    sparsity: Literal["horseshoe", "group_lasso"] | None = None
    """A prior that leaves only some features with target loadings."""
    sparsity_strength: Positive = 1.0
    """The group lasso's penalty, as a multiple of the one that noise alone rarely overcomes."""
    most_features: Count | None = None
    """With a sparse prior, select at most this many features, and compute t from them alone."""
    ard: bool = False
    """Let factors that the data does not need shrink away."""
    posterior: bool | None = None
    """A variational posterior on the loadings, with intervals. By default only for the horseshoe and ARD."""
    tolerance: NonNegative = 1e-8
    """Stop when a cycle of three passes gains less than this, in nats a value."""
    epochs: Count = 2000
    """The most passes over the data, in both stages together."""

    headline = ("train/loss",)

    def settle_options(self, data: PairedData) -> None:
        if self.noise_per_feature is None:
            self.noise_per_feature = data.standardise
        if self.posterior is None:
            self.posterior = self.sparsity == "horseshoe" or (self.ard and self.sparsity is None)
        if self.sparsity is not None and self.posterior != (self.sparsity == "horseshoe"):
            raise InputError("The horseshoe needs --model.posterior true, and the group lasso needs false.")
        if self.most_features is not None and self.sparsity is None:
            raise InputError("--model.most_features needs --model.sparsity, or --config clvm/sparse.")
        data.batch_size = data.batch_size or data.evaluation_batch_size()
        features, rows = data.content.values.shape[1], [len(part) for part in data.training_strata()]
        if self.shared_dim is None:
            most = min(features - self.target_dim - 1, sum(rows) - self.target_dim - 3)
            self.shared_dim = start.count_shared(*self.sketches(data), self.target_dim, most)
        factors = self.shared_dim + self.target_dim
        if self.shared_dim >= features or factors > min(features, sum(rows) - 2) or self.target_dim >= rows[0]:
            raise InputError(
                f"--model.shared_dim {self.shared_dim} and --model.target_dim {self.target_dim} are too many "
                f"for {features:,} features and {rows[0]:,} + {rows[1]:,} training rows. Lower them."
            )
        by_feature = bool(data.gap_share or self.posterior or self.sparsity or self.ard)
        needed = (
            8.0 * (factors + 2) ** 2 * (features * (12 if self.posterior else 5) + 5 * data.batch_size) * by_feature
        )
        self.reserve(
            needed + 40.0 * data.batch_size * features, f"Fitting {factors} factors", "Lower --model.shared_dim."
        )
        self.schema |= {"gaps": bool(data.gap_share), "target_rows": rows[0]}

    def sketches(self, data: PairedData) -> tuple[start.Sketch, start.Sketch]:
        target, background = (data.sketch(is_target, self.robust, not self.robust) for is_target in (True, False))
        return target, background

    def build(self) -> None:
        assert self.shared_dim is not None
        self.shared, self.factors = self.shared_dim, self.shared_dim + self.target_dim
        features, posterior = len(self.schema["mean"]), bool(self.posterior)
        # Held-out figures come from the training rows alone, and results from all rows.
        self.trained, self.complete = (Estimate(features, self.factors, posterior) for _ in range(2))
        self.pca = Estimate(features, self.factors, False)  # A baseline.
        self.least_noise = LEAST_FEATURE_NOISE if self.noise_per_feature else LEAST_NOISE
        self.freedom = self.degrees_of_freedom if self.robust else None
        self.all_rows = False
        self.converged = False
        self.squarem = Squarem()
        self.point: Tensor | None = None  # Where this pass evaluates. It may be a leap that will be rejected.
        self.totals: Statistics | None = None
        self.kept_terms: dict[str, float] = {}  # Of the loss at the latest point that was kept.
        self.means = Means(FIGURES)

    def initialise(self, data: PairedData) -> None:
        sketches = self.sketches(data)
        loadings, noise = start.starting_values(*sketches, self.shared, self.target_dim, 1e-3)
        means, blank = self.schema["set_means"], self.trained.unpack()
        root = blank.root + (noise / sketches[0].size).sqrt() * torch.eye(self.factors)
        self.trained.store(Parameters(loadings, means, noise.log().expand(len(means)), root))
        self.complete.store(self.trained.unpack())
        self.point = self.trained.vector.data.clone()

        pooled = start.Sketch(torch.cat([sketch.rows for sketch in sketches]), sum(sketch.size for sketch in sketches))
        rank = min(self.factors, len(means) - 1)
        axes, variances, noise = start.probabilistic_pca(pooled, rank, 1e-3)
        loadings = nn.functional.pad(axes * (variances - noise).sqrt(), (0, self.factors - rank))
        self.pca.store(Parameters(loadings, means, noise.log().expand(len(means)), root[:0]))

    def configure_optimizers(self) -> None:
        return None

    def planned_epochs(self) -> int:
        return self.epochs

    def stage(self) -> str:
        return "all rows" if self.all_rows else "training rows"

    def training_loader(self, data: PairedData) -> Loader[Rows]:
        pool = data.pool(summarise=not self.robust)

        def fetch(rows: Tensor) -> Rows:
            return pool.rows.take(rows if self.all_rows else rows[~pool.held_out[rows]])

        strata = [pool.members(is_target) for is_target in (True, False)]
        return Loader(fetch, strata, data.batch_size or data.evaluation_batch_size(), self.shuffle)

    def infer(
        self, parameters: Parameters, values: Tensor, is_target: bool, level: Tensor | None = None
    ) -> linear.Latents:
        return linear.infer(
            parameters, values, self.factors if is_target else self.shared, is_target, self.freedom, level
        )

    @torch.no_grad()
    def train_on(self, batch: Batch[Rows]) -> None:
        assert self.point is not None
        self.point = self.point.to(self.device)
        parameters, rows = self.trained.unpack(self.point), batch.content
        added = Statistics.zeros(parameters, self.schema["gaps"])
        for is_target, span in rows.by_set():
            values, level = rows.values[span].double(), rows.level[span].double()
            if len(values):
                linear.accumulate(added, values, level, self.infer(parameters, values, is_target, level), is_target)
        sum_in_place(added)
        for part, earlier in zip(added, self.totals or (), strict=False):
            part += earlier.to(part)
        self.totals = None if batch.last else added
        if batch.last:
            self.step_from(parameters, added)

    def penalty(self, parameters: Parameters) -> priors.Penalty | None:
        """Return the loadings' prior, with the entropy of their posterior if they have one."""
        if not (self.posterior or self.sparsity or self.ard):
            return None
        squares = parameters.loadings.square() + (parameters.root.square().sum(2) if self.posterior else 0)
        by_column = priors.relevance if self.ard else priors.gaussian if self.posterior else priors.flat
        own = squares[:, self.shared :]
        parts = [by_column(squares[:, : self.shared])]
        if self.sparsity == "horseshoe":
            parts.append(priors.horseshoe(own))
        elif self.sparsity == "group_lasso":
            strength = priors.universal_strength(self.schema["target_rows"], *own.shape)
            parts.append(priors.group_lasso(own, self.sparsity_strength * strength))
        else:
            parts.append(by_column(own))
        entropy = torch.linalg.slogdet(parameters.root).logabsdet.sum()
        return priors.Penalty(
            torch.cat([part.precision for part in parts], 1), sum((part.log_prior for part in parts), entropy)
        )

    def step_from(self, parameters: Parameters, totals: Statistics) -> None:
        assert self.point is not None
        penalty = self.penalty(parameters)
        precision = None if penalty is None else penalty.precision
        stepped = linear.maximise(totals, parameters, precision, bool(self.noise_per_feature), self.least_noise)
        if penalty is None:
            stepped = linear.expand(stepped, totals.latent_moments, self.shared)
        count = totals.counts.sum()
        terms = {"nll": -totals.log_likelihood / count}
        if penalty is not None:
            terms["prior"] = -penalty.log_prior / count
        objective = -float(sum(terms.values()))
        self.point = self.squarem.advance(self.point, objective, pack(stepped))
        if objective == self.squarem.objective or not math.isfinite(self.squarem.objective):
            self.kept_terms = {name: float(term) for name, term in terms.items()}
        self.count_step({name: count.new_tensor(term) for name, term in self.kept_terms.items()})

        safe = linear.orthogonalise(self.trained.unpack(self.squarem.safe(self.point)), self.shared)
        self.complete.store(safe)
        if not self.all_rows:
            self.trained.store(safe)

    def close_epoch(self) -> None:
        assert self.point is not None
        settled = abs(self.squarem.gain) < self.tolerance
        has_more_rows = not self.all_rows and bool((self.data.split != 0).any())
        if has_more_rows and (settled or self.progress.epoch + 1 >= self.epochs // 2):
            self.all_rows, self.point, self.squarem = True, self.squarem.safe(self.point), Squarem()
        else:
            self.converged = self.progress.finished = settled

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        names = ("all_rows", "converged", "point", "kept_terms")
        checkpoint["em"] = {name: getattr(self, name) for name in names}
        checkpoint["em"] |= {"squarem": vars(self.squarem), "totals": self.totals and list(self.totals)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["em"]
        self.all_rows, self.converged = state["all_rows"], state["converged"]
        self.point, self.kept_terms = state["point"], state["kept_terms"]
        self.squarem, self.totals = Squarem(**state["squarem"]), state["totals"] and Statistics(*state["totals"])

    def score(self, batch: Batch[Rows], data: PairedData, split: str) -> None:
        """Score the target's rows, in nats a row and in the data's units."""
        values = batch.content.values[: batch.content.targets].double()
        if not len(values):
            return
        fitted, pca = self.trained.unpack(), self.pca.unpack()
        fitted = fitted._replace(root=fitted.root[:0])
        units = values.isfinite().double() @ self.constant("spread").log()
        likelihoods = {
            "log_likelihood": self.infer(fitted, values, True).log_likelihood,
            "log_likelihood_pca": linear.infer(pca, values, self.factors, True).log_likelihood,
            "log_likelihood_independent": self.independent_log_likelihood(values),
        }
        for name, likelihood in likelihoods.items():
            self.means.update(name, likelihood - units)
        hidden = (
            self.noise(batch)[: len(values)].uniform("hidden", values.shape[1]) < HIDDEN_SHARE
        ) & values.isfinite()
        latents = self.infer(fitted, values.masked_fill(hidden, math.nan), True)
        error = values - fitted.means[:, 0]
        self.means.update("imputation_mse", (error - latents.mean @ fitted.loadings.T).square(), hidden)
        self.means.update("imputation_mse_mean", error.square(), hidden)

    def explain(self, values: Tensor, is_target: bool) -> Explanation:
        parameters = self.complete.unpack()
        latents = self.infer(parameters, values.double(), is_target)
        shared, own = latents.mean[:, : self.shared], latents.mean[:, self.shared :]
        own_loadings = parameters.loadings[:, self.shared : latents.mean.shape[1]]
        target_only = own @ own_loadings.T + parameters.means[:, 0 if is_target else 1]
        whole = target_only + shared @ parameters.loadings[:, : self.shared].T
        if self.most_features is not None and is_target and (selected := self.selected_features()) is not None:
            own = self.infer(parameters, values.double().where(selected, math.nan), True).mean[:, self.shared :]
        return Explanation(shared, own, whole, target_only, latents.weight if self.robust else None)

    def loadings(self) -> tuple[Tensor, Tensor | None]:
        parameters = self.complete.unpack()
        deviation = parameters.root[:, self.shared :].norm(dim=2) if self.posterior else None
        return parameters.loadings[:, self.shared :], deviation

    def selected_features(self) -> Tensor | None:
        if self.sparsity is None:
            return None
        parameters = self.complete.unpack()
        squares = parameters.loadings[:, self.shared :].square().sum(1)
        signal = self.schema["target_rows"] * squares * (-parameters.log_noise).exp()
        rank = signal.argsort(descending=True, stable=True).argsort()
        # Neither prior reaches exactly zero, so a feature has to stand out from what chance gives the others.
        chance = priors.universal_strength(1, len(signal), self.target_dim) ** 2
        return (signal > chance) & (rank < (self.most_features or len(rank)))

    def model_figures(self, data: PairedData) -> dict[str, float]:
        parameters = self.complete.unpack()
        signal = (parameters.loadings.square() * (-parameters.log_noise).exp()[:, None]).sum(0)
        in_use = signal > LEAST_SIGNAL
        return {
            "shared_factors": int(in_use[: self.shared].sum()),
            "target_factors": int(in_use[self.shared :].sum()),
            "converged": int(self.converged),
        }
