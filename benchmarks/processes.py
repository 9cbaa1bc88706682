"""The speed-up of two one-thread processes over one, and the bytes that each puts into the sums of a step."""

import json
import os
import time

import pandas as pd
import pytorch_lightning as pl
import torch.distributed as dist

from benchmarks import harness

SIMULATIONS = {"data.simulations": 400, "data.test_fraction": 0.01, "model.edge_steps": 100}
CASES = {
    "gppvae": ("gppvae/rotated_mnist", {"model.vae_epochs": 0}),
    "gppvae_batch_256": ("gppvae/rotated_mnist", {"model.vae_epochs": 0, "data.batch_size": 256}),
    "clvm": ("clvm/digits_on_grass", {}),
    "clvm_batch_512": ("clvm/digits_on_grass", {"data.batch_size": 512}),
    "nri": ("nri/charged", SIMULATIONS),
    "nri_batch_128": ("nri/charged", SIMULATIONS | {"data.batch_size": 128}),
    "nri_paper": ("nri/paper_mlp", {"data.simulations": 200, "data.epoch_steps": 20}),
}
WARM_UP = 4


class Meter(pl.Callback):
    """Times the steps of the first epoch, writes down what it saw, and ends the command."""

    def __init__(self, steps: int):
        self.steps = steps

    def on_train_start(self, trainer, task):
        self.marks, self.sent, all_reduce = [], 0, dist.all_reduce

        def counted(tensor, *rest, **named):
            self.sent += tensor.nbytes
            all_reduce(tensor, *rest, **named)

        dist.all_reduce = counted

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        self.marks.append((time.perf_counter(), self.sent))
        if index + 2 == trainer.num_training_batches or len(self.marks) > WARM_UP + self.steps:
            if trainer.is_global_zero:
                steps = pd.DataFrame(self.marks[WARM_UP:], columns=["seconds", "bytes"]).diff()
                steps.agg({"seconds": "mean", "bytes": "median"}).to_json(f"{trainer.default_root_dir}/metrics.json")
            os._exit(0)


def measure(case, seed, run_dir):
    preset, options = CASES[case]
    meter = {"class_path": "benchmarks.processes.Meter", "init_args": {"steps": 8 if "paper" in case else 60}}
    options = options | {"trainer.callbacks": [meter], "wandb.mode": "disabled"}
    steps = []
    for devices in (1, 2):
        harness.fit(preset, run_dir / str(devices), seed, **options, **{"trainer.devices": devices})
        steps.append(json.loads((run_dir / f"{devices}/metrics.json").read_text()))
    one, two = steps
    return {
        "step_ms": 1e3 * one["seconds"],
        "speed_up": one["seconds"] / two["seconds"],
        "megabytes": two["bytes"] / 1e6,
    }


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    harness.tabulate(harness.arguments(__doc__, CASES, seeds=[0]), measure)
