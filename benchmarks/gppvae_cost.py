"""What an epoch of the default GPPVAE costs: its growth with the data, and the prior's share of it."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytorch_lightning as pl

from benchmarks import harness
from lsm import presets
from lsm.gppvae.examples import RotatedDigits
from lsm.gppvae.task import GPPVAE
from lsm.training.trainer import quiet_lightning

VIEWS, SIDE, EPOCHS = 20, 16, 12


def write_spots(path, samples):
    """Write images of a spot that circles the centre, at a radius and width that are the object's."""
    random, grid = np.random.default_rng(0), np.linspace(-1, 1, SIDE)
    angle = np.linspace(0, 2 * np.pi, VIEWS, endpoint=False)[:, None, None]
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (samples, SIDE, SIDE))
    for chunk in images.reshape(-1, 500, VIEWS, SIDE, SIDE):
        radius, width = random.uniform(0.2, 0.6, (2, 500, 1, 1, 1))
        squares = (grid - radius * np.cos(angle)) ** 2 + (grid[:, None] - radius * np.sin(angle)) ** 2
        chunk[:] = 255 * np.exp(-squares / width**2)
    images.flush()


def growth(samples):
    with tempfile.TemporaryDirectory() as folder:
        write_spots(Path(folder, "samples.npy"), samples)
        which, view = np.divmod(np.arange(samples), VIEWS)
        options = {
            "data.path": pd.DataFrame({"object": which, "view": view}),
            "data.samples": Path(folder, "samples.npy"),
            "data.view_period": VIEWS,
            "data.batch_size": 256,
            "model.epochs": 2,
            "model.vae_epochs": 1,
            "trainer.log_every_n_steps": 10**9,
        }
        figures = harness.fit("gppvae/default", Path(folder, "run"), **options)
        # From the first epoch's last step to the second's: its steps, one refresh and one validation.
        rate = pd.read_csv(Path(folder, "run/metrics.csv"))["train/rows_per_second"].dropna().iloc[-1]
    epoch = 0.8 * samples / rate
    print(
        f"{samples:>9,} samples: {epoch:6.2f} s an epoch, {1e6 * epoch / samples:.0f} us a sample, "
        f"{figures['gigabytes']:.2f} GB, {figures['seconds']:.0f} s in all"
    )


class PlainVAE(GPPVAE):
    def refresh(self, data, solve_objects=True):
        """A plain VAE has no use for the pass that feeds the prior."""


class Stopwatch(pl.Callback):
    def __init__(self):
        self.starts = []

    def on_train_epoch_start(self, trainer, task):
        self.starts.append(time.perf_counter())


def prior_share():
    """Compare an epoch of the preset with one of the same networks as a plain VAE."""
    options = presets.read_config(presets.find_config("gppvae/rotated_mnist")).get("model", {}) | {"epochs": EPOCHS}
    data, seconds = RotatedDigits(), {PlainVAE: [], GPPVAE: []}
    for task, vae_epochs in [(PlainVAE, EPOCHS), (GPPVAE, 1)] * 2:
        watch, quiet = Stopwatch(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        with quiet_lightning():
            trainer = pl.Trainer(
                devices=1,
                max_epochs=EPOCHS,
                limit_val_batches=0,
                enable_model_summary=False,
                callbacks=[watch],
                **quiet,
            )
            trainer.fit(task(**options, vae_epochs=vae_epochs), datamodule=data)
        seconds[task] += np.diff(watch.starts)[2:].tolist()
    plain, joint = (np.median(times) for times in seconds.values())
    print(
        f"An epoch on rotated MNIST: {joint:.3f} s, or {plain:.3f} s as a plain VAE. "
        f"The prior's share: {1 - plain / joint:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--samples", type=int, nargs="*", default=[10_000, 100_000, 1_000_000], help="multiples of 10,000"
    )
    sizes = parser.parse_args().samples
    prior_share()
    for size in sizes:
        growth(size)
