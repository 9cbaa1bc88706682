"""Runs that earlier releases wrote. As a script, this file adds those of the present format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lsm
from lsm.training.task import FORMAT_VERSION
from tests.support import ROOT, blobs, checkpoint, planted, springs, train

STORED = ROOT / "tests/stored_runs"
SIZES = {
    "gppvae/default": {"view_period": 360, "latent_dim": 2, "object_rank": 2, "channels": [2], "epochs": 4},
    "clvm/gaussian": {"shared_dim": 2},
    "nri/default": {"width": 3, "epochs": 4, "forecast_epochs": 3, "epoch_steps": 1, "batch_size": 4},
}


def inputs(folder):
    with np.load(folder / "data.npz") as arrays:
        return dict(arrays) if "target" in arrays else {"path": dict(arrays)}


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_gives_its_figures_and_resumes(stored):
    data = inputs(stored)
    expected = json.loads((stored / "metrics.json").read_text())
    shutil.copytree(stored, "run")

    assert lsm.load("run").evaluate(**data) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    train("run/config.yaml", **data, run_dir="run", max_epochs=-1)

    assert checkpoint("run")["progress"]["finished"]
    assert checkpoint("run")["progress"]["step"] > checkpoint(stored)["progress"]["step"]


def test_the_present_format_is_stored():
    assert {path.name for path in (STORED / f"format_{FORMAT_VERSION}").iterdir()} == {"gppvae", "clvm", "nri"}


if __name__ == "__main__":
    target, background = (frame.filter(like="gene").to_numpy() for frame in planted(rows=60, features=6, gaps=0.1))
    sets = blobs(6, 6, 8), {"target": target, "background": background}, springs(12, 3, 10)
    for (preset, sizes), arrays in zip(SIZES.items(), sets, strict=True):
        folder = STORED / f"format_{FORMAT_VERSION}" / Path(preset).parent
        folder.mkdir(parents=True)
        np.savez_compressed(folder / "data.npz", **arrays)
        train(preset, **inputs(folder), **sizes, run_dir=folder, max_epochs=2, wandb={"mode": "disabled"})
        for name in ("plots", "results"):
            shutil.rmtree(folder / name)
        for name in ("report.html", ".lock"):
            (folder / name).unlink(missing_ok=True)
