"""The contrastive VAE for counts: the two parts add in log-rate, under a negative binomial."""

import dataclasses

import torch
from torch import Tensor, nn

from lsm import networks
from lsm.clvm.base_task import Explanation
from lsm.clvm.count_data import CountData, log_normalise
from lsm.clvm.neural_task import NeuralTask, draw
from lsm.training.noise import RowNoise

SHARED_FACTORS = 10
DROPOUT = 0.3


def negative_binomial(counts: Tensor, log_mean: Tensor, log_dispersion: Tensor) -> Tensor:
    """Return log p(counts), for the variance mean + mean^2 / dispersion."""
    dispersion, logits = log_dispersion.exp(), log_mean - log_dispersion
    ways = (counts + dispersion).lgamma() - dispersion.lgamma() - (counts + 1).lgamma()
    return ways + counts * logits - (counts + dispersion) * nn.functional.softplus(logits)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class CountVAE(NeuralTask):
    """A contrastive VAE for counts, such as those of single cells. Each row's total is taken as given."""

    default_steps = 1000

    def settle_options(self, data: CountData) -> None:  # type: ignore[override]
        super().settle_options(data)
        self.shared_dim = self.shared_dim or SHARED_FACTORS
        self.hidden = [128] if self.hidden is None else self.hidden

    def build(self) -> None:
        super().build()
        assert self.hidden is not None
        assert self.shared_dim is not None
        features = len(self.schema["mean"])
        self.shared_encoder = networks.perceptron(features, *self.hidden, 2 * self.shared_dim)
        self.shared_decoder = networks.perceptron(self.shared_dim, *reversed(self.hidden), features)
        self.build_target_networks([features], [features], [])
        self.log_dispersion = nn.Parameter(torch.zeros(features))

    def take_apart(
        self, counts: Tensor, is_target: bool, noise: RowNoise | None
    ) -> tuple[Explanation, dict[str, Tensor]]:
        column = 0 if is_target else 1
        # Each set is centred on its own mean, so that z cannot simply say which set a row is from.
        inputs = log_normalise(counts) - self.constant("log_means")[column].to(counts)
        if noise is not None and self.training:
            inputs = inputs * (noise.uniform("dropout", inputs.shape[1]) > DROPOUT) / (1 - DROPOUT)
        mean, log_std = self.shared_encoder(inputs).to(counts.dtype).chunk(2, dim=1)
        shared, shared_divergence = draw(mean, log_std - 1, noise, "shared")
        own, own_divergence = counts[:, :0], counts.new_zeros(len(counts))
        own_part = self.constant("log_shares")[column].to(counts).expand_as(counts)
        if is_target:
            mean, log_std = self.encoder_net(inputs).to(counts.dtype).chunk(2, dim=1)
            own, own_divergence = draw(mean, log_std - 1, noise, "target")
            own_part = own_part + self.target_response(own)
        log_total = counts.sum(1, keepdim=True).clamp(min=1e-6).log()
        log_mean = (own_part + self.shared_decoder(shared)).log_softmax(1) + log_total
        reconstruction = -negative_binomial(counts, log_mean, self.log_dispersion).sum(1)
        terms = {"reconstruction": reconstruction, "kl_shared": shared_divergence, "kl_target": own_divergence}
        return Explanation(shared, own, log_mean.exp(), (own_part.log_softmax(1) + log_total).exp()), terms

    def score_target(self, values: Tensor, terms: dict[str, Tensor]) -> None:
        self.means.update("log_likelihood", -torch.stack(list(terms.values())).sum(0))
        self.means.update("reconstruction_log_likelihood", -terms["reconstruction"])
        log_mean = self.constant("log_shares")[0] + values.sum(1, keepdim=True).clamp(min=1e-6).log()
        independent = negative_binomial(values.double(), log_mean, self.constant("log_dispersion"))
        self.means.update("log_likelihood_independent", independent.sum(1))
