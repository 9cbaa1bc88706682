import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import lsm
from lsm import cli, presets
from lsm.errors import InputError
from lsm.parser import FitCLI, Request
from tests.support import ROOT, command, fit, train

RUN_FILES = [
    "config.yaml",
    "checkpoints/last.ckpt",
    "checkpoints/best.ckpt",
    "metrics.csv",
    "metrics.json",
    "report.html",
]
RESULTS = {
    "gppvae": ["latents.csv"],
    "clvm": ["target_embedding.csv", "shared_embedding.csv", "loadings.csv", "imputed_target.*", "target_only.*"],
    "nri": ["edges.npz", "edges.csv"],
}


@pytest.mark.parametrize("preset", presets.presets())
def test_every_preset_runs_and_writes_a_run_folder(preset, cases):
    family, config = preset.split("/")[0], presets.read_config(presets.find_config(preset))
    if "dataset" not in config:
        given = cases["clvm_counts" if preset == "clvm/counts" else family]
        options = [
            word
            for flag, value in zip(given[::2], given[1::2], strict=True)
            if flag.startswith("--data")
            for word in (flag, value)
        ]
    elif family == "nri":
        options = [
            "--data.simulations",
            12,
            "--data.frames",
            15,
            "--data.horizon",
            3,
            "--data.batch_size",
            4,
            "--data.epoch_steps",
            1,
        ]
    else:
        pytest.importorskip("mlxtend")
        options = []

    fit("--config", preset, *options, "--trainer.max_steps", 2)

    (run,) = Path("runs").iterdir()
    assert [name for name in RUN_FILES if not (run / name).is_file()] == []
    assert [name for name in RESULTS[family] if not list(run.glob(f"results/{name}"))] == []
    assert "Resume the run to finish it" in (run / "report.html").read_text("utf-8")


def test_bare_help_lists_the_presets_without_importing_torch():
    script = "import sys, lsm.cli; lsm.cli.fit(['--help']); print('torch' in sys.modules)"

    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT).stdout

    assert all(name in output for name in presets.presets())
    assert output.endswith("False\n")


def test_help_and_print_config_follow_the_stacked_configs(capsys):
    Path("mine.yaml").write_text("model:\n  target_dim: 5\n  shared_dim: 1\n")
    for flag in ("--help", "--print_config"):
        with pytest.raises(SystemExit, match="0"):
            cli.fit(["--config", "clvm/gaussian", "--config=mine.yaml", "--model.shared_dim", "4", flag])
        output = capsys.readouterr().out
        if flag == "--help":
            assert "Factors that only the target has" in " ".join(output.split())
            assert "--model.edge_types" not in output

    assert {"target_dim": 5, "shared_dim": 4}.items() <= yaml.safe_load(output)["model"].items()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--config", "nri/spring"], "Did you mean 'nri/springs'"),
        (["--model.edge_typs", "3"], "Did you mean '--model.edge_types'"),
        (["--model.batch_size", "3"], "Did you mean --data.batch_size"),
        (["--model.edge_types", "1"], "must be at least 2"),
        (["--model.symmetric", "perhaps"], "--model.symmetric cannot be 'perhaps'. Give true or false"),
        (["--model.edge_prior", "[a,b]"], "Give a list in brackets"),
        (["--model.width", "wide"], "Give a whole number"),
        (["--data.path", "absent.npz"], "absent.npz does not exist"),
        (["--data.path", "flat.npz"], r"flat.npz: 'states' has shape \(4, 5\)"),
        (["--config", "typo.yaml"], "typo.yaml: There is no option --model.widht"),
        (["--trainer.accumulate_grad_batches", "2"], "--data.batch_size"),
        (["--trainer.precision", "16-mixed"], "bf16-mixed"),
        (["--trainer.devices", "0"], "--trainer options"),
        (["--ckpt_path", "last"], "no checkpoint at"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(mistake, message, cases):
    np.savez("flat.npz", states=np.zeros((4, 5)))
    Path("typo.yaml").write_text("model:\n  widht: 3\n")

    with pytest.raises(InputError, match=message):
        fit(*cases["nri"], "--run_dir", "run", *mistake)
    assert not Path("run").exists()


def test_a_mistake_exits_with_status_2_and_a_few_lines():
    _, errors = command("lsm.fit", "--config", "nri/default", "--data.path", "absent.npz", status=2)

    assert errors.startswith("error: absent.npz does not exist")
    assert len(errors.splitlines()) == 1


def test_a_dry_run_describes_the_data_and_writes_nothing(cases):
    output, _ = command("lsm.fit", *cases["clvm"], "--dry_run")

    assert "12 features" in output
    assert "not fitted: kind" in output
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("kind", ["gppvae", "clvm", "clvm_vae", "nri", "nri_paper"])
def test_evaluate_and_predict_repeat_the_runs_figures_and_files(kind, cases, capsys):
    fit(*cases[kind], "--run_dir", "run")
    capsys.readouterr()

    cli.evaluate(["run", "--device", "cpu"])
    figures = json.loads(capsys.readouterr().out)
    cli.predict(["run/checkpoints/best.ckpt", "--output", "again", "--device", "cpu"])

    assert figures == json.loads(Path("run/metrics.json").read_text())
    for path in Path("run/results").glob("*.csv"):
        assert Path("again", path.name).read_text() == path.read_text()


@pytest.mark.parametrize("kind", ["gppvae", "clvm", "clvm_vae", "nri", "nri_paper"])
def test_figures_do_not_depend_on_the_batch_size(kind, cases, monkeypatch):
    fit(*cases[kind], "--run_dir", "run", "--data.test_fraction", 0.4, "--trainer.precision", 64)
    fitted = lsm.load("run")

    for size in (1, 5, 101):
        monkeypatch.setattr(fitted.data_classes()[0], "evaluation_batch_size", lambda _, size=size: size)
        figures = fitted.evaluate()
        assert figures == pytest.approx(fitted.metrics, rel=1e-6)


def test_a_checkpoint_works_in_a_new_process_from_its_path_alone(cases):
    fit(*cases["nri"], "--run_dir", "run")
    Path("run/checkpoints/best.ckpt").rename("alone.ckpt")

    output, _ = command("lsm.evaluate", "alone.ckpt", "--device", "cpu")

    assert json.loads(output) == json.loads(Path("run/metrics.json").read_text())


def test_python_takes_arrays_and_leaves_no_trace():
    from tests.support import planted

    target, background = planted()
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()

    fitted = train(
        "clvm/gaussian",
        target=target.drop(columns="kind").to_numpy(),
        data={"background": torch.tensor(background.values)},
        **{"model.target_dim": 3},
    )

    assert list(fitted.embed()) == ["t1", "t2", "t3"]
    assert "variation that the background lacks" in repr(fitted)
    assert fitted.plots()["embedding"]._repr_png_().startswith(b"\x89PNG")
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()
    assert list(Path().iterdir()) == []
    with pytest.raises(InputError, match="Did you mean 'shared_dim'"):
        train("clvm/gaussian", shared_dims=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pattern", "{object}_{view}.png"),
        ("path", "run [2]: a.csv"),
        ("decimal", ","),
        ("separator", "|"),
        ("id_column", "007"),
    ],
)
def test_text_that_looks_like_yaml_stays_text(name, value):
    parsed = FitCLI(Request(["--config", "gppvae/default", f"--data.{name}", value]))

    assert parsed.plain_config()["data"][name] == value


def test_a_list_of_one_needs_no_brackets():
    flags = ["--config", "clvm/gaussian", "--data.label_columns", "a b,c", "--data.target_values=1"]

    data = FitCLI(Request(flags, overrides={"data.background_values": "control"})).plain_config()["data"]

    assert (data["label_columns"], data["target_values"], data["background_values"]) == (["a b", "c"], [1], ["control"])


def test_lightnings_own_trainer_and_loading_work(cases):
    import pytorch_lightning as pl

    from lsm.gppvae.data import ViewData
    from lsm.gppvae.task import GPPVAE

    data, task = ViewData(path=cases["gppvae"][3]), GPPVAE(epochs=2, latent_dim=3)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=5, enable_progress_bar=False, logger=False)

    trainer.fit(task, datamodule=data)

    loaded = GPPVAE.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.progress.finished
    assert trainer.test(loaded, datamodule=data, verbose=False) == trainer.test(task, datamodule=data, verbose=False)


def test_python_prints_what_it_understood_unless_told_not_to_and_takes_live_callbacks(cases, capsys):
    import logging

    import pytorch_lightning as pl

    epochs = []
    count = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: epochs.append(1))
    log = logging.getLogger("lsm")

    train("nri/default", path=cases["nri"][3], epoch_steps=1, max_epochs=2, callbacks=[count])
    assert (capsys.readouterr().out, len(epochs)) == ("", 2)
    train("nri/default", path=cases["nri"][3], dry_run=True, enable_progress_bar=True)

    assert "30 sequences of 3 objects" in (output := capsys.readouterr().out)
    assert "Training needs about" in output
    assert (log.handlers, log.level, log.propagate) == ([], logging.NOTSET, True)


def test_every_preset_has_a_return_type():
    from typing import get_args

    from lsm import api

    typed = [name for kind in (api.GPPVAEPreset, api.CLVMPreset, api.NRIPreset) for name in get_args(kind)]

    assert sorted(typed) == sorted(presets.presets())
