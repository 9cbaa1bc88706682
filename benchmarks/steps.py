"""A training step at fixed sizes: its time, its share of the processor's peak, and what is spent around it."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.flop_counter import FlopCounterMode

import lsm
from benchmarks import gppvae_data
from benchmarks.clvm_data import planted

WARM_UP, COUNTED_STEP = 6, 4
IN_PLACE = {torch.ops.aten.addmm_: lambda _, left, right, **rest: 2 * left[0] * left[1] * right[1]}
LONG_EPOCH = {"simulations": 300, "epoch_steps": 100}


def gaussian():
    target, background, _ = planted(60_000, 200, gaps=0.1)
    return {"target": target, "background": background, "shared_dim": 10}


CASES = {
    "gppvae/rotated_mnist": lambda: {"vae_epochs": 0},
    "gppvae/default": lambda: {"path": gppvae_data.eth80()["data.path"], "vae_epochs": 0},
    "gppvae/paper_joint": lambda: {"vae_epochs": 0, "gp_epochs": 0},
    "clvm/gaussian": gaussian,
    "clvm/digits_on_grass": dict,
    # With so few planned steps, edges are inferred from the fourth.
    "nri/charged": lambda: LONG_EPOCH | {"edge_steps": 100},
    "nri/paper_mlp": lambda: LONG_EPOCH,
}


class Measured(Exception):
    pass


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak(device, dtype):
    """Return the best rate of a large matrix product, in operations a second."""
    size, times = 8192 if device == "cuda" else 1536, []
    matrix = torch.randn(size, size, device=device).to(dtype)
    # Linear layers and convolutions may use a faster library than the plain product does.
    products = [
        torch.mm,
        *[lambda left, right: left.numpy() @ right.numpy()] * (device == "cpu" and dtype.itemsize > 2),
    ]
    for product in products * 4:
        started = clock()
        product(matrix, matrix)
        times.append(clock() - started)
    return 2 * size**3 / min(times)


class Stopwatch(pl.Callback):
    """Times `train_on` within one epoch, and all that happens between its calls."""

    def __init__(self, steps, compiled):
        self.steps, self.compiled, self.spans, self.logging = steps, compiled, [], 0.0

    def on_train_start(self, trainer, task):
        train_on, record = task.train_on, task.record
        for name, network in task.named_children():
            if self.compiled and name in ("encoder_net", "decoder_net", "judge"):
                network.compile(mode=self.compiled)

        def timed(batch):
            torch.compiler.cudagraph_mark_step_begin()
            started = clock()
            if len(self.spans) == COUNTED_STEP and not self.compiled:
                with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
                    train_on(batch)
                self.operations = counter.get_total_flops()
            else:
                train_on(batch)
            self.spans.append((started, clock()))

        def timed_record(figures):
            started = clock()
            record(figures)
            self.logging += clock() - started

        task.train_on, task.record = timed, timed_record

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if len(self.spans) < min(self.steps + WARM_UP, trainer.num_training_batches - 1):
            return
        starts, ends = np.array(self.spans[WARM_UP:]).T
        self.figures = {
            "step_ms": 1e3 * np.median(ends - starts),
            "around_ms": 1e3 * (np.mean(starts[1:] - ends[:-1]) + self.logging / len(self.spans)),
            "warm_up_s": starts[0] - self.spans[0][0],
        }
        saves = []
        for _ in range(3):
            started = clock()
            trainer.save_checkpoint(Path(trainer.default_root_dir, "timed.ckpt"), weights_only=False)
            saves.append(clock() - started)
        self.figures["checkpoint_ms"] = 1e3 * np.median(saves)
        raise Measured


def measure(preset, device, compiled):
    slow = preset == "nri/paper_mlp" and device == "cpu"
    watch = Stopwatch(6 if slow else 54, compiled)
    options = CASES[preset]() | {"accelerator": device, "enable_progress_bar": False, "callbacks": [watch]}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Measured):
        lsm.train(preset, **options, run_dir=folder, wandb={"mode": "offline" if device == "cpu" else "disabled"})
    if not compiled:
        dtype = {"clvm/gaussian": torch.float64, "nri/paper_mlp": torch.bfloat16}.get(preset, torch.float32)
        rate, best = watch.operations / watch.figures["step_ms"] * 1e3, peak(device, dtype)
        watch.figures |= {"gflops": rate / 1e9, "peak_gflops": best / 1e9, "share_of_peak": rate / best}
    return watch.figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", choices=["default", "reduce-overhead"], help="try torch.compile on the networks")
    chosen = parser.parse_args()
    for preset in chosen.presets:
        figures = measure(preset, chosen.device, chosen.compile)
        print(preset, *(f"{name}={value:.3g}" for name, value in figures.items()), flush=True)
