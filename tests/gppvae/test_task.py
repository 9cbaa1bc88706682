import pytest
import pytorch_lightning as pl
import torch
from torch.distributions import MultivariateNormal, Normal

from lsm.gppvae.data import ViewData
from lsm.gppvae.task import GPPVAE
from lsm.training.batches import Batch
from lsm.training.noise import RowNoise
from tests.support import blobs


def model_and_data(**options):
    data = ViewData(path=blobs(5, 6), view_period=360, batch_size=7)
    task = GPPVAE(latent_dim=3, object_rank=2, vae_epochs=0, epochs=1, learn_noise=True, **options)
    task.prepare(data, seed=0)
    rows = data.rows("train")
    return task.double(), data, Batch(data.fetch(rows), rows, len(rows), True).to(torch.device("cpu"), torch.float64)


def dense_terms(task, batch):
    """The negative ELBO's terms from torch.distributions, with the full covariance matrix."""
    mean, log_std = task.encode(batch.content)
    latents = mean + log_std.exp() * RowNoise(0, 0, batch.rows, torch.float64).normal("latents", 3)
    factor = task.factor(batch.content)
    covariance = factor @ factor.T + task.latent_noise() * torch.eye(len(factor)).double()
    gaussian = MultivariateNormal(factor.new_zeros(len(factor)), covariance)
    likelihood = Normal(task.decoder_net(latents), task.log_noise.exp())
    return {
        "reconstruction": -likelihood.log_prob(task.standardise(batch.content.samples)).sum(),
        "prior": -gaussian.log_prob(latents.T).sum(),
        "entropy": -Normal(mean, log_std.exp()).entropy().sum(),
        "prior_at_means": -gaussian.log_prob(mean.T).sum(),
    }


def test_published_update_steps_once_on_the_exact_full_data_gradient():
    task, data, batch = model_and_data(update_rule="published")
    terms = dense_terms(task, batch)
    loss = (terms["reconstruction"] + terms["prior"] + terms["entropy"]) / batch.size
    expected = torch.autograd.grad(loss, list(task.parameters()))
    seen = []

    class Spy(pl.Callback):
        def on_train_start(self, trainer, task):
            def record(*_):
                seen.append([weight.grad.clone() for weight in task.parameters()])

            trainer.optimizers[0].register_step_pre_hook(record)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    pl.Trainer(precision="64-true", max_epochs=1, callbacks=[Spy()], **options).fit(task, datamodule=data)

    assert data.steps_per_epoch() > 2
    assert len(seen) == 1
    torch.testing.assert_close(seen[0], list(expected), rtol=1e-8, atol=1e-9)
    assert task.shown["train/loss"] == pytest.approx(loss.item(), rel=1e-10)


def test_default_update_uses_the_elbo_with_the_variance_in_closed_form():
    task, data, batch = model_and_data(predictive_share=0)
    with torch.no_grad():
        task.refresh(data)
    expected = dense_terms(task, batch)
    variance_term = (2 * task.encode(batch.content)[1]).exp().sum() / (2 * task.latent_noise())

    terms = task.stepwise_terms(batch, "joint")

    torch.testing.assert_close(terms["prior"], expected["prior_at_means"] + variance_term)
    for name in ("reconstruction", "entropy"):
        torch.testing.assert_close(terms[name], expected[name])
