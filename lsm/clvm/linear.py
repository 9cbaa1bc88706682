"""The linear contrastive model, and the two steps of EM for it. All of it runs in float64.

    target      x = S z + W t + mu_x + noise
    background  y = S z       + mu_y + noise

Gaps are marginalised. With Student-t noise, or a posterior on the loadings, the same steps are
coordinate ascent on the ELBO, each factor at its closed-form optimum.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Keeps the M-step defined for a feature with fewer values than there are factors.
RIDGE = 1e-9
WEIGHT_ITERATIONS = 30


class Parameters(NamedTuple):
    loadings: Tensor  # [S W], (features, factors)
    means: Tensor  # [mu_x mu_y], (features, 2)
    log_noise: Tensor  # The log of the noise's variance, (features,)
    # R with R R^T the posterior covariance of a row of loadings, (features, factors, factors).
    # For a point estimate it has no entries.
    root: Tensor

    def covariance(self) -> Tensor | None:
        return self.root @ self.root.mT if self.root.numel() else None


class Latents(NamedTuple):
    """The posterior of each row of one set."""

    mean: Tensor  # (rows, factors)
    covariance: Tensor  # (rows, factors, factors), or with one row that holds for all
    weight: Tensor  # The noise's expected precision relative to normal, (rows,). Outliers have little.
    log_likelihood: Tensor  # (rows,): exact for Gaussian noise and a point estimate, else a lower bound


class Statistics(NamedTuple):
    """Sums over rows. The regressors u are (z, t, is target, is background)."""

    moments: Tensor  # Weighted u u^T over a feature's rows, (features or 1, factors + 2, factors + 2)
    products: Tensor  # Weighted x u, (features, factors + 2)
    squares: Tensor  # Weighted x^2, (features,)
    counts: Tensor  # (features,)
    latent_moments: Tensor  # u u^T over all rows
    log_likelihood: Tensor

    @classmethod
    def zeros(cls, parameters: Parameters, gaps: bool) -> "Statistics":
        features, size = len(parameters.loadings), parameters.loadings.shape[1] + 2
        shapes = (features if gaps else 1, size, size), (features, size), (features,), (features,), (size, size), ()
        return cls(*(parameters.loadings.new_zeros(shape) for shape in shapes))


def infer(
    parameters: Parameters,
    values: Tensor,
    factors: int,
    is_target: bool,
    freedom: float | None = None,
    level: Tensor | None = None,
) -> Latents:
    """Return the posterior of the first `factors` factors, for rows (rows, features) with NaN for gaps.

    `freedom` makes the noise Student-t. `level`, by default 1, is how much of the mean a row holds, and
    its square is how many rows it counts for: see `summarise`.
    """
    level = values.new_ones(len(values)) if level is None else level
    loadings, precision = parameters.loadings[:, :factors], (-parameters.log_noise).exp()
    centred = values.addcmul(level[:, None], parameters.means[:, 0 if is_target else 1].contiguous(), value=-1)
    uncertainty = parameters.covariance()
    if (observed := _observed(values)) is not None:
        centred.nan_to_num_()
        second = loadings[:, :, None] * loadings[:, None, :]
        second = second if uncertainty is None else second.add_(uncertainty[:, :factors, :factors])
        gram = _weighted_sums(observed, second.mul_(precision[:, None, None]))
    else:
        observed = values.new_ones(1, values.shape[1])
        gram = (loadings.T * precision @ loadings)[None]
        if uncertainty is not None:
            gram = gram + (uncertainty[:, :factors, :factors] * precision[:, None, None]).sum(0)
    pull, energy, count = centred @ (loadings * precision[:, None]), centred.square_() @ precision, observed.sum(1)

    weight = values.new_ones(1) if freedom is None else _noise_weights(gram, pull, energy, count, freedom)
    cholesky = torch.linalg.cholesky_ex(torch.eye(factors).to(gram) + weight[:, None, None] * gram).L
    inverse = torch.linalg.solve_triangular(cholesky, torch.eye(factors).to(gram), upper=False)
    covariance = inverse.mT @ inverse
    mean = weight[:, None] * _times(covariance, pull)
    log_det = 2 * cholesky.diagonal(dim1=1, dim2=2).log().sum(1) + observed @ parameters.log_noise
    constant = -(log_det + count * math.log(2 * math.pi)) / 2
    if freedom is not None:
        shape = (freedom + count) / 2
        constant = constant + shape.lgamma() - math.lgamma(freedom / 2) + freedom / 2 * math.log(freedom / 2)
        constant = constant + shape * (1 + (weight / shape).log()) - freedom / 2 * weight
    log_likelihood = level.square() * constant - weight * (energy - (mean * pull).sum(1)) / 2
    return Latents(mean, covariance, weight.expand(len(values)), log_likelihood)


def _observed(values: Tensor) -> Tensor | None:
    """Return 1 for a value and 0 for a gap, or None if there are no gaps. Arithmetic is faster than masks."""
    return values.mul(0).add_(1).nan_to_num_() if values.sum().isnan() else None


def _weighted_sums(weights: Tensor, matrices: Tensor) -> Tensor:
    """Return weights @ matrices, over the first axis of symmetric matrices, for the work of one triangle."""
    size = matrices.shape[1]
    upper, right = torch.triu_indices(size, size, device=matrices.device)
    place = upper.new_empty(size, size)
    place[upper, right] = place[right, upper] = torch.arange(len(upper), device=matrices.device)
    triangles = matrices.flatten(1).gather(1, (upper * size + right).expand(len(matrices), -1))
    return (weights @ triangles).gather(1, place.flatten().expand(len(weights), -1)).view(-1, size, size)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrices[0].T if len(matrices) == 1 else (matrices @ vectors[..., None])[..., 0]


def _noise_weights(gram: Tensor, pull: Tensor, energy: Tensor, count: Tensor, freedom: float) -> Tensor:
    """Solve for each row's weight jointly with its latents. In the eigenbasis that is scalar work."""
    eigenvalues, basis = torch.linalg.eigh(gram)
    squares = _times(basis.mT, pull).square()
    weight = torch.ones_like(energy)
    for _ in range(WEIGHT_ITERATIONS):
        variance = 1 / (1 + weight[:, None] * eigenvalues)
        gain = weight[:, None] * variance
        error = energy + (squares * gain * (gain * eigenvalues - 2) + eigenvalues * variance).sum(1)
        weight = (freedom + count) / (freedom + error)
    return weight


def accumulate(totals: Statistics, values: Tensor, level: Tensor, latents: Latents, is_target: bool) -> None:
    """Add one set's rows to `totals`."""
    factors, size = latents.mean.shape[1], len(totals.latent_moments)
    regressors = values.new_zeros(len(values), size)
    regressors[:, :factors], regressors[:, -2 if is_target else -1] = latents.mean, level
    weighted, counted = regressors * latents.weight[:, None], level.square()

    def summed_covariance(weights: Tensor) -> Tensor:
        if len(latents.covariance) == 1:
            return weights.sum() * latents.covariance[0]
        return torch.tensordot(weights, latents.covariance, dims=1)

    if (observed := _observed(values)) is not None:
        values = values.nan_to_num()
        moments = weighted[:, :, None] * regressors[:, None, :]
        moments[:, :factors, :factors] += latents.weight[:, None, None] * latents.covariance
        totals.moments.add_(_weighted_sums(observed.T, moments))
        totals.counts.add_(observed.sum(0))
    else:
        totals.moments.add_(weighted.T @ regressors)
        totals.moments[:, :factors, :factors] += summed_covariance(counted * latents.weight)
        totals.counts.add_(counted.sum())
    totals.products.addmm_(values.T, weighted)
    totals.squares.add_(latents.weight @ values.square())
    totals.latent_moments.addmm_(regressors.T, regressors)
    totals.latent_moments[:factors, :factors] += summed_covariance(counted)
    totals.log_likelihood.add_(latents.log_likelihood.sum())


def maximise(
    totals: Statistics, old: Parameters, prior_precision: Tensor | None, noise_per_feature: bool, least_noise: float
) -> Parameters:
    """Return the M-step: S, W and the means jointly, and then the noise.

    prior_precision: of each loading, (features, factors).
    """
    factors = old.loadings.shape[1]
    system = totals.moments + RIDGE * torch.eye(factors + 2).to(totals.moments)
    if prior_precision is not None:
        ridge = torch.nn.functional.pad(prior_precision * old.log_noise.exp()[:, None], (0, 2))
        system = system + ridge.diag_embed()
    cholesky = torch.linalg.cholesky_ex(system).L
    if len(system) == 1:
        solved = torch.cholesky_solve(totals.products.T, cholesky[0]).T
    else:
        solved = torch.cholesky_solve(totals.products[..., None], cholesky)[..., 0]
    error = totals.squares + ((_times(totals.moments, solved) - 2 * totals.products) * solved).sum(1)
    root = old.root
    if root.numel():
        identity = torch.eye(factors).to(root)
        root = torch.linalg.solve_triangular(cholesky[:, :factors, :factors].mT, identity, upper=True)
        root = root * (old.log_noise / 2).exp()[:, None, None]
        error = error + ((totals.moments[:, :factors, :factors] @ root) * root).sum((1, 2))
    noise = (
        error / totals.counts.clamp(min=1)
        if noise_per_feature
        else (error.sum() / totals.counts.sum()).expand_as(error)
    )
    return Parameters(solved[:, :factors], solved[:, factors:], noise.clamp(min=least_noise).log(), root)


def expand(parameters: Parameters, latent_moments: Tensor, shared: int) -> Parameters:
    """Return the extra step of parameter-expanded EM (Liu, Rubin and Wu, 1998).

    Fit a wider prior, in which t has any mean and covariance and z depends linearly on t and on the
    set, then fold it into the loadings. Plain EM crawls along exactly these directions.
    """
    moments, factors = latent_moments, parameters.loadings.shape[1]
    z, t, rest = slice(shared), slice(shared, factors), slice(shared, None)
    regression = torch.linalg.solve(moments[rest, rest], moments[rest, z]).T
    z_covariance = (moments[z, z] - regression @ moments[rest, z]) / (moments[-2, -2] + moments[-1, -1])
    t_mean = moments[t, -2] / moments[-2, -2]
    t_covariance = moments[t, t] / moments[-2, -2] - t_mean.outer(t_mean)
    shared_loadings = parameters.loadings[:, z]
    own = parameters.loadings[:, t] + shared_loadings @ regression[:, :-2]
    means = parameters.means + shared_loadings @ regression[:, -2:]
    means[:, 0] += own @ t_mean
    roots = (torch.linalg.cholesky_ex(covariance).L for covariance in (z_covariance, t_covariance))
    return parameters._replace(loadings=torch.cat([shared_loadings, own], 1) @ torch.block_diag(*roots), means=means)


def orthogonalise(parameters: Parameters, shared: int) -> Parameters:
    """Rotate S and W to orthogonal columns in order of variance, with each one's largest entry positive."""
    second = parameters.loadings.T @ parameters.loadings
    if (covariance := parameters.covariance()) is not None:
        second = second + covariance.sum(0)
    blocks = second[:shared, :shared], second[shared:, shared:]
    rotation = torch.block_diag(*(torch.linalg.eigh(block).eigenvectors.flip(1) for block in blocks))
    rotated = parameters.loadings @ rotation
    signs = rotated.gather(0, rotated.abs().argmax(0, keepdim=True)).lt(0) * -2 + 1
    root = parameters.root if covariance is None else (rotation * signs).T @ parameters.root
    return parameters._replace(loadings=rotated * signs, root=root)


def summarise(scatter: Tensor, mean: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return features + 1 rows, and their levels, that EM cannot tell from `count` complete rows.

    Gaussian EM sees complete rows only through their `mean`, and their `scatter` about it.
    """
    eigenvalues, basis = torch.linalg.eigh(scatter)
    rows = torch.cat([basis.T * eigenvalues.clamp(min=0).sqrt()[:, None], mean[None] * math.sqrt(count)])
    level = rows.new_zeros(len(rows))
    level[-1] = math.sqrt(count)
    return rows, level
