"""The contrastive VAE: x = f_s(z) + f_t(t) + noise, and y = f_s(z) + noise.

Trained freely, the shared networks learn the target's own variation too. So only the background trains
them, and a target row's z is inferred as a background row's is, from what f_t(t) leaves of it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lsm import networks
from lsm.clvm import start, texture
from lsm.clvm.base_task import Explanation
from lsm.clvm.data import PairedData
from lsm.clvm.neural_task import NeuralTask, draw
from lsm.errors import InputError
from lsm.options import Count
from lsm.training.noise import RowNoise

LEAST_NOISE = 1e-3
# For images too large for `texture`, the shared factors keep this share of the background's variance, up to a limit.
IMAGE_VARIANCE, MOST_IMAGE_FACTORS = 0.9, 400
CORRECTION_WIDTH = 64


class SharedPart(nn.Module):
    """Probabilistic PCA of the background, plus networks that start at zero and learn what it misses."""

    def __init__(self, features: int, factors: int) -> None:
        super().__init__()
        self.loadings = nn.Buffer(torch.zeros(features, factors))
        self.projection, self.log_std = nn.Buffer(torch.zeros(features, factors)), nn.Buffer(torch.zeros(factors))
        self.log_noise = nn.Parameter(torch.zeros(features))
        self.gain = nn.Buffer(torch.ones(()))
        self.encoder = networks.perceptron(factors, CORRECTION_WIDTH, 2 * factors)
        self.decoder = networks.perceptron(factors, CORRECTION_WIDTH, features)
        for weight in (*self.encoder[-1].parameters(), *self.decoder[-1].parameters()):
            nn.init.zeros_(weight)

    @torch.no_grad()
    def start_from(self, background: start.Sketch) -> None:
        axes, variances, noise = start.probabilistic_pca(background, self.loadings.shape[1], LEAST_NOISE)
        self.loadings.copy_(axes * (variances - noise).sqrt())
        self.projection.copy_(axes * (variances - noise).sqrt() / variances)
        self.log_std.copy_((noise / variances).log() / 2)
        self.log_noise.fill_(float(noise.log()))
        self.gain.fill_(float((len(axes) / noise / (len(axes) - (1 - noise / variances).sum())).sqrt()))

    def unexplained(self, values: Tensor) -> Tensor:
        """Return what the principal components leave of rows, scaled to unit variance in the background."""
        return self.gain * (values - values @ self.projection @ self.loadings.T)

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        mean = values @ self.projection
        shift, log_std = self.encoder(mean).chunk(2, dim=1)
        return mean + shift * self.log_std.exp(), self.log_std + log_std

    def decode(self, shared: Tensor) -> Tensor:
        return shared @ self.loadings.T + self.decoder(shared) * (self.log_noise.detach() / 2).exp()

    @contextlib.contextmanager
    def frozen(self, frozen: bool) -> Iterator[None]:
        learns = self.log_noise.requires_grad
        self.requires_grad_(learns and not frozen)
        try:
            yield
        finally:
            self.requires_grad_(learns)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContrastiveVAE(NeuralTask):
    """A contrastive VAE with additive decoders, for tables and for images."""

    channels: list[Count] | None = None
    """For images, the widths of the convolutions, each of which halves the image."""

    def settle_options(self, data: PairedData) -> None:
        super().settle_options(data)
        shape, features = self.schema["shape"], len(self.schema["mean"])
        if self.channels is None or len(shape) == 1:
            self.channels = networks.default_channels(shape)
        if self.hidden is None:
            self.hidden = [] if self.channels else [64, 64]
        self.background = background = data.sketch(False)
        most = int(min(features, background.size)) - 1
        if self.channels and features <= start.EXACT_SIZE and background.size >= texture.FEWEST_IMAGES:
            self.background, factors = texture.background_model(background.rows, shape, LEAST_NOISE)
            self.shared_dim, most = self.shared_dim or factors, features - 1
        if self.shared_dim is None and self.channels:
            variances = start.principal_axes(background, min(most, MOST_IMAGE_FACTORS))[0]
            total = background.rows.square().sum() / background.size
            self.shared_dim = max(1, int((variances.cumsum(0) < IMAGE_VARIANCE * total).sum()))
        elif self.shared_dim is None:
            self.shared_dim = start.count_shared(data.sketch(True), background, self.target_dim, most)
        if self.shared_dim > most:
            raise InputError(f"--model.shared_dim is {self.shared_dim}, but the background supports at most {most}.")

    def build(self) -> None:
        super().build()
        assert self.channels is not None
        assert self.shared_dim is not None
        shape = self.schema["shape"]
        self.shape = [*shape, 1] if len(shape) == 2 else shape
        self.shared = SharedPart(math.prod(shape), self.shared_dim)
        # The encoder sees a row, and what the background's principal components leave of it.
        self.build_target_networks([*self.shape[:-1], 2 * self.shape[-1]], self.shape, self.channels)

    def initialise(self, data: PairedData) -> None:
        self.shared.start_from(self.background)
        del self.background

    def take_apart(
        self, values: Tensor, is_target: bool, noise: RowNoise | None
    ) -> tuple[Explanation, dict[str, Tensor]]:
        mean = self.constant("set_means")[:, 0 if is_target else 1].to(values)
        known, centred = values.isfinite(), (values - mean).nan_to_num()
        own, own_part, own_divergence = centred[:, :0], torch.zeros_like(centred), centred.new_zeros(len(centred))
        if is_target:
            with torch.autocast(self.device.type, enabled=False):
                left = self.shared.unexplained(centred)
            inputs = torch.cat([part.unflatten(1, self.shape) for part in (centred, left * known)], dim=-1)
            own_mean, own_log_std = self.encoder_net(inputs).to(values.dtype).chunk(2, dim=1)
            own, own_divergence = draw(own_mean, own_log_std - 3, noise, "target")
            own_part = self.target_response(own)
        # Hundreds of shared factors cancel to a small residual, which bfloat16 would lose.
        with self.shared.frozen(is_target), torch.autocast(self.device.type, enabled=False):
            shared, shared_divergence = draw(*self.shared.encode((centred - own_part) * known), noise, "shared")
            whole = own_part + self.shared.decode(shared)
            log_noise = self.shared.log_noise.clamp(min=math.log(LEAST_NOISE))
            misfit = ((centred - whole).square() * (-log_noise).exp() + log_noise + math.log(2 * math.pi)) * known
        terms = {"reconstruction": misfit.sum(1) / 2, "kl_shared": shared_divergence, "kl_target": own_divergence}
        return Explanation(shared, own, whole + mean, own_part + mean), terms

    def score_target(self, values: Tensor, terms: dict[str, Tensor]) -> None:
        units = values.isfinite().double() @ self.constant("spread").log()
        self.means.update("log_likelihood", -torch.stack(list(terms.values())).sum(0) - units)
        self.means.update("log_likelihood_independent", self.independent_log_likelihood(values) - units)
