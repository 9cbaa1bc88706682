"""Every model option changes what is learned or predicted."""

import dataclasses

import pytest
import torch

from lsm import presets
from lsm.parser import FitCLI, Request
from tests.support import checkpoint, fit

CHANGES = {
    "gppvae": {
        "latent_dim": 3,
        "channels": "[4]",
        "hidden": "[5]",
        "noise_std": 0.9,
        "learn_noise": "true",
        "epochs": 3,
        "learning_rate": 0.1,
        "object_kernel": "rbf",
        "view_kernel": "matern",
        "object_rank": 2,
        "view_rank": 3,
        "update_rule": "published",
        "vae_epochs": 0,
        "gp_epochs": 1,
        "gp_learning_rate": 0.1,
        "predictive_share": 0,
        "weight_decay": 0.5,
    },
    "clvm": {
        "target_dim": 1,
        "shared_dim": 1,
        "noise_per_feature": "false",
        "robust": "true",
        "sparsity": "group_lasso",
        "ard": "true",
        "posterior": "true",
        "tolerance": 10,
        "epochs": 4,
    },
    "clvm_variational": {"degrees_of_freedom": 20},
    "clvm_vae": {"hidden": "[3]", "learning_rate": 0.1, "weight_decay": 0},
    "nri": {
        "edge_types": 3,
        "symmetric": "false",
        "edge_prior": "[0.9,0.1]",
        "shared_graph": "true",
        "silent_first_type": "true",
        "edge_steps": 100,
        "forecast_steps": 0,
        "forecast_epochs": 1,
        "prediction_steps": 2,
        "width": 9,
        "frames_per_step": 3,
        "learning_rate": 0.1,
        "max_gradient_norm": 0.001,
        "epochs": 5,
    },
    "nri_paper": {
        "encoder": "cnn",
        "decoder": "rnn",
        "encoder_width": 5,
        "temperature": 2,
        "noise_variance": 1,
        "halving_epochs": 1,
        "balancing_steps": 0,
        "symmetric": "true",
    },
}
# These act only with other options, on images or on some processors. All but the last are tested elsewhere.
ELSEWHERE = {"patience", "most_features", "sparsity_strength", "channels", "encoder", "decoder", "use_bfloat16"}


def weights(arguments, run_dir):
    fit(*arguments, "--run_dir", run_dir, "--trainer.max_steps", 18)
    return torch.cat([value.flatten().double() for value in checkpoint(run_dir)["state_dict"].values()])


@pytest.mark.parametrize("kind", CHANGES)
def test_every_option_changes_the_weights(kind, cases, monkeypatch):
    monkeypatch.setattr("lsm.run.Run._publish", lambda *_: None)
    usual = weights(cases[kind], "usual")

    idle = [
        name
        for name, value in CHANGES[kind].items()
        if torch.equal(weights([*cases[kind], f"--model.{name}", value], name), usual)
    ]

    assert idle == []


@pytest.mark.parametrize("preset", presets.presets())
def test_no_option_is_left_out_above(preset):
    family = preset.split("/")[0]
    tested = {name for kind, changes in CHANGES.items() if kind.startswith(family) for name in changes}
    tested |= ELSEWHERE

    task = FitCLI(Request(["--config", preset])).classes.task

    assert {field.name for field in dataclasses.fields(task)} <= tested
