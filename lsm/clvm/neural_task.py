"""What the contrastive VAE and its form for counts share: the networks for t, and training."""

import dataclasses
import math

import torch
from torch import Tensor

from lsm import networks
from lsm.clvm.base_task import ContrastTask, Explanation
from lsm.clvm.data import PairedData
from lsm.clvm.rows import Rows
from lsm.options import Count, NonNegative, Positive
from lsm.own_classes import OwnClass
from lsm.training.batches import Batch
from lsm.training.metrics import Means
from lsm.training.noise import RowNoise
from lsm.training.task import warm_then_decay

# For this share of training t is free of its prior, whose pull then rises over as much again. Any pull at the
# start can silence t before the decoder has found a use for it.
FREE_SHARE = 0.05
# A factor is in use if its mean varies more than this over the target's rows.
ACTIVE_VARIANCE, ACTIVITY_ROWS = 0.01, 1000


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NeuralTask(ContrastTask):
    hidden: list[Count] | None = None
    """Widths of the dense hidden layers."""
    encoder: OwnClass | None = None
    """Your own network from a target row to t, by class_path."""
    decoder: OwnClass | None = None
    """Your own network from t to the target-only part, by class_path."""
    epochs: Count | None = None
    """The length of training, over which the learning rate is laid out."""
    learning_rate: Positive = 3e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.1
    """AdamW's decay of the weight matrices."""

    default_steps = 3000
    monitor = "loss"
    headline = ("train/loss", "val/loss")

    def take_apart(
        self, values: Tensor, is_target: bool, noise: RowNoise | None
    ) -> tuple[Explanation, dict[str, Tensor]]:
        """Explain rows by draws of their latents, or without `noise` by their means.

        Also return 'reconstruction', 'kl_shared' and 'kl_target' of each row's negative ELBO, in nats.
        """
        raise NotImplementedError

    def explain(self, values: Tensor, is_target: bool) -> Explanation:
        return self.take_apart(values, is_target, None)[0]

    def score_target(self, values: Tensor, terms: dict[str, Tensor]) -> None:
        """Add held-out target rows to `means`."""
        raise NotImplementedError

    def target_response(self, own: Tensor) -> Tensor:
        """Return f_t(t), as (rows, features)."""
        return self.decoder_net(own).flatten(1).to(own.dtype)

    def settle_options(self, data: PairedData) -> None:
        data.batch_size = data.batch_size or min(128, max(16, len(data.rows("train")) // 16))
        size = networks.BYTES_A_VALUE * data.batch_size * len(self.schema["mean"])
        self.reserve(size, "A step", "Lower --data.batch_size, or give fewer features.")
        self.schema["steps_per_epoch"] = data.steps_per_epoch()
        if self.epochs is None:
            self.epochs = min(200, max(3, math.ceil(self.default_steps / data.steps_per_epoch())))

    def build_target_networks(self, inputs: list[int], outputs: list[int], channels: list[int]) -> None:
        assert self.hidden is not None
        self.encoder_net = networks.make_encoder(self.encoder, inputs, channels, self.hidden, 2 * self.target_dim)
        self.decoder_net = networks.make_decoder(self.decoder, outputs, channels, self.hidden, self.target_dim)

    def build(self) -> None:
        names = ["loss", "log_likelihood", "log_likelihood_independent", "reconstruction_log_likelihood"]
        self.means = Means(names)

    def planned_epochs(self) -> int:
        assert self.epochs is not None
        return self.epochs

    def stage(self) -> str:
        return "train"

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {
                "params": [weight for weight in self.parameters() if (weight.ndim > 1) == decays],
                "weight_decay": self.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        # With a longer memory, the first large gradients would keep the steps small while the weights decay.
        groups = [group | {"base_lr": self.learning_rate} for group in groups]
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def terms_by_set(self, batch: Batch[Rows]) -> list[dict[str, Tensor]]:
        rows, noise = batch.content, self.noise(batch)
        return [self.take_apart(rows.values[span], is_target, noise[span])[1] for is_target, span in rows.by_set()]

    def train_on(self, batch: Batch[Rows]) -> None:
        target, background = self.terms_by_set(batch)
        terms = {name: (target[name].sum() + background[name].sum()) / batch.size for name in target}
        total_steps = self.planned_epochs() * self.schema["steps_per_epoch"]
        # Only the gradient is weakened, so that the logged terms stay those of the bound.
        pull = min(1.0, max(0.0, self.progress.step / (FREE_SHARE * total_steps) - 1))
        terms["kl_target"] = terms["kl_target"].detach().lerp(terms["kl_target"], pull)
        self.update(self.backpropagate(terms), warm_then_decay(self.progress.step, total_steps))

    def score(self, batch: Batch[Rows], data: PairedData, split: str) -> None:
        target, background = self.terms_by_set(batch)
        for terms in (target, background):
            self.means.update("loss", torch.stack(list(terms.values())).sum(0))
        if split == "test":
            self.score_target(batch.content.values[: batch.content.targets], target)

    def loadings(self) -> tuple[Tensor, None]:
        """Return the decoder's mean slope from -1 to 1 along each factor."""
        steps = torch.eye(self.target_dim, device=self.device, dtype=self.dtype)
        return (self.target_response(steps) - self.target_response(-steps)).T / 2, None

    def model_figures(self, data: PairedData) -> dict[str, float]:
        rows = data.set_rows(True)
        values = data.fetch(rows[:: 1 + len(rows) // ACTIVITY_ROWS]).values.to(self.device, self.dtype)
        parts = self.explain(values, True)
        shared, own = (int((means.var(0, correction=0) > ACTIVE_VARIANCE).sum()) for means in (parts.shared, parts.own))
        return {"shared_factors": shared, "target_factors": own}


def draw(mean: Tensor, log_std: Tensor, noise: RowNoise | None, purpose: str) -> tuple[Tensor, Tensor]:
    """Return a draw, or without `noise` the mean, and each row's KL divergence from N(0, I)."""
    divergence = (mean.square() + (2 * log_std).exp() - 1 - 2 * log_std).sum(1) / 2
    return mean if noise is None else mean + log_std.exp() * noise.normal(purpose, mean.shape[1]), divergence
