import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml

import lsm
from lsm import cli
from lsm.errors import InputError
from lsm.gppvae.data import ViewData
from lsm.gppvae.task import GPPVAE
from tests.support import assert_same_weights, checkpoint, fit

NETWORKS = {"encoder": "Encoder", "decoder": "Decoder"}
OWN = {
    "gppvae": NETWORKS | {"view_kernel": "RationalQuadratic", "object_kernel": "RationalQuadratic"},
    "clvm_vae": NETWORKS,
    "clvm_counts": NETWORKS,
    "nri_paper": {"encoder": "EdgeEncoder", "decoder": "Pull"},
}


def flags(classes):
    return [f"--model.{option}.class_path=tests.own_modules.{name}" for option, name in classes.items()]


@pytest.mark.parametrize("kind", OWN)
def test_own_classes_train_resume_and_load_with_trust(kind, cases, capsys):
    names = [f"tests.own_modules.{name}" for name in OWN[kind].values()]
    trust = [f"--trust={name}" for name in names]
    fit(*cases[kind], *flags(OWN[kind]), "--run_dir", "straight")
    fit(*cases[kind], *flags(OWN[kind]), "--run_dir", "run", "--trainer.max_steps", 1)
    early = lsm.load("run", trust=names).task

    fit("--resume", "run", "--trainer.max_steps", -1, *trust)
    capsys.readouterr()
    cli.evaluate(["run", "--device", "cpu", *trust])

    assert json.loads(capsys.readouterr().out) == json.loads(Path("straight/metrics.json").read_text())
    assert_same_weights("straight", "run")
    final = checkpoint("run")["state_dict"]
    own = {name: part for name, part in early.named_modules() if type(part).__module__ == "tests.own_modules"}
    assert len(own) == len(names)
    for prefix, part in own.items():
        assert all(not torch.equal(final[name], weight) for name, weight in part.named_parameters(prefix))


def test_an_own_rbf_kernel_gives_the_built_in_one(cases):
    arguments = [*cases["gppvae"], "--trainer.precision", 64, "--trainer.max_epochs", 3]
    fit(*arguments, "--model.view_kernel", "rbf", "--run_dir", "ours")

    fit(*arguments, *flags({"view_kernel": "Rbf"}), "--run_dir", "theirs")

    assert_same_weights("ours", "theirs", tolerance=1e-6)


def test_init_args_come_from_flags_and_from_files(cases):
    spec = {"class_path": "tests.own_modules.Encoder", "init_args": {"width": 7}}
    Path("mine.yaml").write_text(yaml.safe_dump({"model": {"encoder": spec}}))

    for run_dir, options in {
        "file": ["--config", "mine.yaml"],
        "flags": [*flags({"encoder": "Encoder"}), "--model.encoder.init_args.width", 7],
    }.items():
        fit(*cases["gppvae"], *options, "--run_dir", run_dir, "--trainer.max_steps", 1)
        assert len(checkpoint(run_dir)["state_dict"]["encoder_net.1.bias"]) == 7


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"class_path": "absent.Encoder"}, "cannot be imported"),
        ({"class_path": "pathlib.Path"}, "subclass of torch.nn.Module"),
        ({"class_path": "tests.own_modules.Decoder"}, "must take shape, outputs"),
        ({"path": "tests.own_modules.Encoder"}, "Give class_path"),
    ],
)
def test_a_wrong_class_is_explained(spec, message, cases):
    with pytest.raises(InputError, match=message):
        fit(*cases["gppvae"], "--model.encoder", json.dumps(spec))


@pytest.fixture
def stranger(monkeypatch, tmp_path):
    """A module that leaves a mark when it is imported."""
    Path("stranger.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield "stranger.Thing"
    assert not Path("imported").exists()


def test_a_stored_run_imports_nothing_without_trust(cases, stranger):
    fit(*cases["gppvae"], "--run_dir", "run", "--trainer.max_steps", 1)
    spec = {"class_path": stranger}

    for group, option, value in [
        ("model", "encoder", spec),
        ("trainer", "callbacks", [spec]),
        ("trainer", "logger", stranger),
        ("trainer", "plugins", [stranger]),
    ]:
        stored = checkpoint("run")
        stored["config"][group][option] = value
        torch.save(stored, "theirs.ckpt")
        Path("run/config.yaml").write_text(yaml.safe_dump(stored["config"]))
        openers = [lambda: fit("--ckpt_path", "theirs.ckpt"), lambda: fit("--resume", "run")]
        if group == "model":
            openers += [lambda: lsm.load("theirs.ckpt"), lambda: cli.predict(["theirs.ckpt", "--output", "out"])]
        for opener in openers:
            with pytest.raises(InputError, match=f"--trust {stranger}"):
                opener()


def test_lightnings_own_loading_asks_for_trust_too(cases):
    task = GPPVAE(epochs=1, encoder={"class_path": "tests.own_modules.Encoder"})
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, enable_progress_bar=False, logger=False)
    trainer.fit(task, datamodule=ViewData(path=cases["gppvae"][3]))
    path = trainer.checkpoint_callback.best_model_path

    with pytest.raises(InputError, match="trust"):
        GPPVAE.load_from_checkpoint(path)
    loaded = GPPVAE.load_from_checkpoint(path, trust=["tests.own_modules.Encoder"])

    torch.testing.assert_close(loaded.state_dict(), task.state_dict())


class Marks:
    def __reduce__(self):
        return Path.touch, (Path("imported"),)


def test_no_checkpoint_or_data_file_is_unpickled(cases, stranger):
    torch.save({"format_version": 1, "config": Marks()}, "theirs.ckpt")
    np.savez("theirs.npz", states=np.array([Marks()]))
    Path("theirs.npy").write_bytes(pickle.dumps(Marks()))

    with pytest.raises(InputError, match="holds more than weights"):
        lsm.load("theirs.ckpt")
    for path in ("theirs.npz", "theirs.npy"):
        with pytest.raises(InputError, match="never loaded"):
            fit(*cases["nri"], "--data.path", path)


def test_a_stored_config_cannot_bring_in_a_class_through_another_file(cases, stranger):
    fit(*cases["gppvae"], "--run_dir", "run", "--trainer.max_steps", 1)
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("more.yaml").write_text(yaml.safe_dump({"class_path": stranger}))

    for change in ({"config": ["more.yaml"]}, {"trainer": "more.yaml"}, {"model": {"encoder": "more.yaml"}}):
        Path("run/config.yaml").write_text(yaml.safe_dump(stored | change))
        with pytest.raises(InputError, match=r"--trust more\.yaml"):
            fit("--resume", "run")
