import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from lsm.errors import InputError, TrainingError
from lsm.training.task import Task
from tests.support import KINDS, assert_same_weights, checkpoint, contents, fit, history, springs


class Crash(Exception):
    pass


def crash_after(monkeypatch, batches):
    original, done = Task.training_step, []

    def training_step(self, batch, batch_idx):
        done.append(batch.content is not None)
        if sum(done) > batches:
            raise Crash
        original(self, batch, batch_idx)

    monkeypatch.setattr(Task, "training_step", training_step)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_stopped_in_every_way_ends_bit_for_bit_like_a_straight_one(kind, cases, monkeypatch):
    arguments = [*cases[kind], "--trainer.log_every_n_steps", 2]
    fit(*arguments, "--run_dir", "straight")

    fit(*arguments, "--run_dir", "broken", "--trainer.max_steps", 3)
    fit("--resume", "broken", "--trainer.max_steps", -1, "--trainer.max_epochs", 4)
    assert checkpoint("broken")["progress"]["epoch"] == 4
    with monkeypatch.context() as patch:
        crash_after(patch, 3)
        with pytest.raises(Crash):
            fit(*arguments, "--run_dir", "broken", "--checkpoint_seconds", 0)
    fit(*arguments, "--run_dir", "broken")

    for name in ("last", "best"):
        assert_same_weights("straight", "broken", name=name)
    pd.testing.assert_frame_equal(history("straight"), history("broken"), check_like=True)
    assert Path("straight/metrics.json").read_text() == Path("broken/metrics.json").read_text()


@pytest.mark.parametrize("kind", ["gppvae", "nri"])
def test_float64_survives_a_resume(kind, cases):
    arguments = [*cases[kind], "--trainer.precision", 64]
    fit(*arguments, "--run_dir", "straight", "--trainer.max_epochs", 3)
    fit(*arguments, "--run_dir", "broken", "--trainer.max_epochs", 2)

    fit("--resume", "broken", "--trainer.max_epochs", 3)

    assert_same_weights("straight", "broken")


def test_the_saved_config_repeats_the_run_from_anywhere(cases, monkeypatch):
    np.savez("tracks.npz", **springs())
    fit(*cases["nri"], "--data.path", "tracks.npz", "--run_dir", "first")
    config = yaml.safe_load(Path("first/config.yaml").read_text())
    monkeypatch.chdir("first")

    fit("--config", "config.yaml", "--run_dir", "../second")

    assert config["model"]["frames_per_step"] is not None
    assert_same_weights(".", "../second")


def test_a_checkpoint_alone_continues_in_another_folder(cases):
    fit(*cases["gppvae"], "--run_dir", "straight")
    fit(*cases["gppvae"], "--run_dir", "start", "--trainer.max_epochs", 2)

    fit("--ckpt_path", "start/checkpoints/last.ckpt", "--run_dir", "rest", "--trainer.max_epochs", -1)

    assert_same_weights("straight", "rest")


def test_the_time_limit_counts_from_each_start(cases):
    fit(*cases["nri"], "--run_dir", "run", "--trainer.max_time", "00:00:00:00")
    saved = checkpoint("run")
    assert saved["progress"]["step"] == 1
    saved["callbacks"]["TimeLimit"]["time_elapsed"]["train"] = 1e6
    torch.save(saved, "run/checkpoints/last.ckpt")

    fit("--resume", "run", "--trainer.max_time", "00:01:00:00")

    assert checkpoint("run")["progress"]["finished"]


def test_another_model_seed_or_data_set_is_refused_and_the_run_left_alone(cases):
    fit(*cases["nri"], "--run_dir", "run", "--trainer.max_epochs", 1)
    np.savez("other.npz", **springs(seed=1))
    before = contents("run")

    for arguments, message in [
        ([*cases["nri"], "--model.width", 9], "--model.width 6, not 9"),
        ([*cases["nri"], "--seed_everything", 5], "--seed_everything"),
        ([*cases["nri"], "--data.path", "other.npz"], "different data"),
        ([*cases["nri"], "--trainer.precision", 64], "precision"),
        (cases["clvm"], "--task nri, not clvm"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(*arguments, "--run_dir", "run")
    assert contents("run") == before


def test_a_folder_with_a_users_own_files_is_not_overwritten(cases):
    Path("metrics.csv").write_text("mine")

    with pytest.raises(InputError, match="would be overwritten"):
        fit(*cases["clvm"], "--run_dir", ".")
    assert Path("metrics.csv").read_text() == "mine"


def test_a_cut_checkpoint_is_named_and_the_other_one_serves(cases):
    fit(*cases["nri"], "--run_dir", "straight")
    fit(*cases["nri"], "--run_dir", "run", "--trainer.max_epochs", 2)
    last = Path("run/checkpoints/last.ckpt")
    last.write_bytes(last.read_bytes()[:5000])

    with pytest.raises(InputError, match=r"last\.ckpt is cut short"):
        fit("--resume", "run")
    fit("--resume", "run", "--ckpt_path", "best", "--trainer.max_epochs", -1)

    assert_same_weights("straight", "run")


def test_a_write_that_fails_halfway_keeps_the_previous_checkpoint(cases, monkeypatch):
    fit(*cases["nri"], "--run_dir", "run", "--trainer.max_epochs", 1)
    before, write_bytes = contents("run/checkpoints"), Path.write_bytes

    def disk_full(path, content):
        write_bytes(path, content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(TrainingError, match="No space left"):
        fit("--resume", "run", "--trainer.max_epochs", 3)

    assert contents("run/checkpoints") == before


def test_a_nan_stops_the_run_names_the_term_and_keeps_the_last_good_state(cases, monkeypatch):
    backpropagate = Task.backpropagate

    def poisoned(self, terms):
        return backpropagate(self, {**terms, "kl": terms["kl"] * (torch.nan if self.progress.step == 7 else 1)})

    monkeypatch.setattr(Task, "backpropagate", poisoned)
    with pytest.raises(TrainingError, match="'kl' became nan at step 8"):
        fit(*cases["nri_paper"], "--run_dir", "run", "--checkpoint_seconds", 0)

    saved = checkpoint("run")
    assert saved["progress"]["step"] == 7
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())


@pytest.mark.parametrize("kind", ["gppvae", "clvm", "nri"])
def test_logged_terms_add_up_to_the_loss_and_figures_are_flat(kind, cases):
    fit(*cases[kind], "--run_dir", "run")
    logged = history("run").filter(like="train/").drop(columns="train/learning_rate", errors="ignore").dropna(how="all")

    np.testing.assert_allclose(logged.drop(columns="train/loss").sum(axis=1), logged["train/loss"], rtol=1e-5)
    assert len(logged) >= 6
    assert {type(value) for value in json.loads(Path("run/metrics.json").read_text()).values()} <= {int, float}
