"""Small data sets, and ways to run the commands on them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import lsm
from lsm import cli
from lsm.nri.simulators import simulate

ROOT = Path(__file__).parent.parent
QUIET = ["--wandb.mode", "disabled", "--trainer.enable_progress_bar", "false", "--trainer.accelerator", "cpu"]
KINDS = ["gppvae", "gppvae_published", "gppvae_cvae", "gppvae_livae", "nri", "nri_paper"]
KINDS += ["clvm", "clvm_complete", "clvm_variational", "clvm_vae", "clvm_counts"]


def blobs(objects=12, views=8, size=12, seed=0):
    """Images of a spot that circles the centre. Each object has its own radius, width and brightness."""
    random = np.random.default_rng(seed)
    radius, width, brightness = random.uniform([[0.3], [0.25], [0.4]], [[0.6], [0.5], [1.0]], (3, objects))
    which, view = np.divmod(np.arange(objects * views), views)
    angle = 2 * np.pi * view / views
    grid = np.linspace(-1, 1, size)
    across = grid[None, None, :] - (radius[which] * np.cos(angle))[:, None, None]
    down = grid[None, :, None] - (radius[which] * np.sin(angle))[:, None, None]
    samples = brightness[which, None, None] * np.exp(-(across**2 + down**2) / width[which, None, None] ** 2)
    names = np.array([f"thing{number}" for number in range(objects)])
    return {"samples": samples.astype(np.float32), "object": names[which], "view": view * 360 / views}


def planted(rows=120, features=12, carriers=4, groups=2, gaps=0.0, strength=3.0, seed=0):
    """A target and a background with two shared factors. Subgroups differ in the first `carriers` features."""
    random = np.random.default_rng(seed)
    shared = 2 * random.normal(size=(2, features))
    target, background = (
        random.normal(size=(n, 2)) @ shared + 0.5 * random.normal(size=(n, features)) for n in (rows, rows - 17)
    )
    group = np.arange(rows) % groups
    corners = np.stack([np.cos(2 * np.pi * group / groups), np.sin(2 * np.pi * group / groups)], axis=1)
    phases = 2 * np.pi * np.arange(carriers) / carriers + 0.6
    target[:, :carriers] += strength * corners @ np.stack([np.cos(phases), np.sin(phases)])
    frames = []
    for values in (target, background):
        values = np.where(random.random(values.shape) < gaps, np.nan, values)
        frames.append(pd.DataFrame(values, columns=[f"gene{number}" for number in range(features)]))
    return frames[0].assign(kind=[f"kind{number}" for number in group]), frames[1]


def counts(seed=0):
    """200 target cells of two kinds and 150 background cells, with one shared factor."""
    random = np.random.default_rng(seed)
    kind = np.where(np.arange(350) < 200, np.arange(350) % 2 * 2 - 1, 0)
    log_rate = 0.5 * random.normal(size=(350, 1)) * random.normal(size=30) + kind[:, None] * (np.arange(30) < 6)
    cells = {
        "barcode": [f"cell{row}" for row in range(350)],
        "set": np.where(kind, "target", "background"),
        "kind": kind,
    }
    return random.poisson(random.uniform(2, 8, (350, 1)) * np.exp(log_rate)), pd.DataFrame(cells)


def springs(sequences=30, objects=3, frames=16, seed=0):
    states, edges = simulate("springs", sequences, objects, frames, seed)
    return {"states": states.numpy(), "edges": edges.numpy()}


def write_cases(folder):
    """Return arguments for a tiny run of each kind of training. All have several batches an epoch."""
    np.savez(folder / "blobs.npz", **blobs())
    np.savez(folder / "springs.npz", **springs())
    for suffix, options in (("", {"gaps": 0.1}), ("_complete", {"rows": 200})):
        for name, frame in zip(("target", "background"), planted(**options), strict=True):
            frame.to_csv(folder / f"{name}{suffix}.csv", index=False)

    np.save(folder / "counts.npy", counts()[0])
    counts()[1].to_csv(folder / "cells.csv", index=False)

    def contrast(suffix):
        files = f"--data.target {folder}/target{suffix}.csv --data.background {folder}/background{suffix}.csv"
        return f"{files} --data.label_columns [kind] --data.batch_size 50 --model.shared_dim 2"

    views = f"--data.path {folder}/blobs.npz --data.view_period 360 --data.batch_size 16 --model.latent_dim 4"
    tracks = (
        f"--data.path {folder}/springs.npz --data.epoch_steps 1 --data.batch_size 5 --model.width 6 --model.epochs 6"
    )
    gppvae = f"--config gppvae/default {views} --model.object_rank 3"
    commands = {
        "gppvae": f"{gppvae} --model.epochs 6 --model.vae_epochs 1",
        "gppvae_published": f"{gppvae} --model.epochs 22 --model.vae_epochs 1 --model.gp_epochs 2 "
        "--model.update_rule published",
        "gppvae_cvae": f"--config gppvae/cvae {views} --model.epochs 6 --trainer.check_val_every_n_epoch 2",
        "gppvae_livae": f"--config gppvae/livae {views} --model.epochs 6 --trainer.check_val_every_n_epoch 2",
        "clvm": f"--config clvm/gaussian {contrast('')} --model.tolerance 0 --model.epochs 24",
        "clvm_complete": f"--config clvm/gaussian {contrast('_complete')} --model.tolerance 0 --model.epochs 24",
        "clvm_variational": f"--config clvm/sparse {contrast('')} --model.robust true --model.ard true "
        "--model.tolerance 0 --model.epochs 24",
        "clvm_vae": f"--config clvm/cvae {contrast('')} --model.epochs 6",
        "clvm_counts": f"--config clvm/counts --data.target {folder}/counts.npy --data.annotations {folder}/cells.csv "
        "--data.set_column set --data.batch_size 60 --model.hidden [8] --model.epochs 6",
        "nri": f"--config nri/default {tracks} --model.symmetric true",
        "nri_paper": f"--config nri/paper_mlp {tracks} --model.encoder_width 6",
    }
    return {name: command.split() for name, command in commands.items()}


def fit(*arguments):
    """Run `python -m lsm.fit` in this process, which saves importing torch again."""
    cli.fit([*QUIET, *map(str, arguments)])


def train(preset, **options):
    return lsm.train(preset, **{"enable_progress_bar": False, "accelerator": "cpu", **options})


def start(module, *arguments, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": paths, **environment},
        start_new_session=True,
    )


def command(module, *arguments, status=0, **environment):
    """Run a command in a process of its own, and return what it printed to each stream."""
    process = start(module, *arguments, **environment)
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def checkpoint(run_dir, name="last"):
    return torch.load(Path(run_dir) / "checkpoints" / f"{name}.ckpt", weights_only=True, map_location="cpu")


def assert_same_weights(first, second, tolerance=0.0, name="last"):
    left, right = checkpoint(first, name), checkpoint(second, name)
    assert left["progress"]["step"] == right["progress"]["step"]
    torch.testing.assert_close(left["state_dict"], right["state_dict"], rtol=tolerance, atol=tolerance)


def history(run_dir):
    table = pd.read_csv(Path(run_dir) / "metrics.csv")
    return table.drop(columns="train/rows_per_second")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


if __name__ == "__main__":
    write_cases(Path(sys.argv[1]))
