"""The two models that Casale et al. (2018) compare with."""

import dataclasses

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from lsm.errors import InputError
from lsm.gppvae.base_task import ViewTask
from lsm.gppvae.data import SampleData, Samples
from lsm.training.batches import Batch
from lsm.training.distributed import sum_in_place


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Baseline(ViewTask):
    """A plain VAE that remembers mean latents in `remembered`, by the slots of `slot`."""

    def slot_count(self) -> int:
        raise NotImplementedError

    def slot(self, content: Samples) -> Tensor:
        raise NotImplementedError

    def check_data(self, data: SampleData) -> None:
        if len(data.objects.names) > self.schema["object"]["count"]:
            raise InputError(
                f"Object {str(data.objects.names[-1])!r} is new, and a baseline predicts only the objects that it was "
                "fitted to. Use --config gppvae/default."
            )

    def build(self) -> None:
        super().build()
        assert self.latent_dim is not None
        self.reserve(16.0 * self.slot_count() * self.latent_dim, "This baseline", "Use --config gppvae/default.")
        self.remembered = nn.Buffer(torch.zeros(self.slot_count(), self.latent_dim))
        self.counts = nn.Buffer(torch.zeros(self.slot_count()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": self.parameters(), "base_lr": self.learning_rate}], fused=True)

    def stage(self) -> str:
        return "vae"

    def train_on(self, batch: Batch[Samples]) -> None:
        self.update(self.backpropagate({name: term / batch.size for name, term in self.vae_terms(batch).items()}))

    def refresh(self, data: SampleData) -> None:
        self.remembered.zero_()
        self.counts.zero_()
        for batch, mean, _ in self.encodings(data, "train", "context"):
            self.remembered.index_add_(0, self.slot(batch.content), mean)
            self.counts.index_add_(0, self.slot(batch.content), torch.ones_like(mean[:, 0]))
        sum_in_place([self.remembered, self.counts])
        self.remembered.div_(self.counts.clamp(min=1)[:, None])


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class CVAE(Baseline):
    """A VAE that is told the view. It decodes an object's mean latents with the wanted view."""

    def slot_count(self) -> int:
        return self.schema["object"]["count"]

    def slot(self, content: Samples) -> Tensor:
        return content.object

    def condition_size(self) -> int:
        views = self.schema["view"]
        return len(views["observed"]["columns"]) if views["observed"] else views["count"]

    def conditions(self, content: Samples) -> list[Tensor]:
        if self.schema["view"]["observed"]:
            return [content.view_features]
        return [one_hot(content.view, self.condition_size()).to(self.dtype)]

    def predict_mean(self, pairs: Samples) -> Tensor:
        return self.restore(self.decode(self.remembered[pairs.object], pairs))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LIVAE(Baseline):
    """A plain VAE. It interpolates an object's latents between the two nearest views that it was seen in."""

    def settle_options(self, data: SampleData) -> None:
        super().settle_options(data)
        if not self.schema["view"]["observed"]:
            raise InputError("LIVAE interpolates between views, so it needs numeric ones or --data.view_features.")
        self.schema["view"] = {**self.schema["view"], "features": data.views.features}

    def build(self) -> None:
        super().build()
        self.views = nn.Buffer(self.schema["view"]["features"].clone(), persistent=False)

    def slot_count(self) -> int:
        return self.schema["object"]["count"] * self.schema["view"]["count"]

    def slot(self, content: Samples) -> Tensor:
        return content.object * len(self.views) + content.view

    def predict_mean(self, pairs: Samples) -> Tensor:
        seen = self.counts.view(-1, len(self.views))[pairs.object] > 0
        distance = (pairs.view_features[:, None] - self.views).norm(dim=-1).where(seen, 1e9)
        nearest = distance.topk(min(2, len(self.views)), largest=False)
        weights = nn.functional.normalize(1 / nearest.values.clamp(min=1e-9), p=1, dim=1)
        latents = self.remembered[pairs.object[:, None] * len(self.views) + nearest.indices]
        return self.restore(self.decode((weights[..., None] * latents).sum(1), pairs))
