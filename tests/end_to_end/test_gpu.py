import json
import warnings
from pathlib import Path

import pytest
import torch

import lsm
from lsm.training.checkpoints import Checkpointer
from tests.support import KINDS, checkpoint, fit

pytestmark = pytest.mark.gpu

CUDA = ["--trainer.accelerator", "cuda"]


def figures(run_dir):
    return json.loads(Path(run_dir, "metrics.json").read_text())


@pytest.fixture(params=KINDS)
def arguments(request, cases):
    return cases[request.param]


def test_a_run_that_moves_between_gpu_and_cpu_ends_like_one_on_the_cpu(arguments):
    arguments = [*arguments, "--trainer.precision", 64]
    fit(*arguments, "--run_dir", "cpu", "--trainer.max_steps", 22)

    for device, steps in (("cuda", 7), ("cpu", 12), ("cuda", 22)):
        fit(*arguments, "--run_dir", "moved", "--trainer.accelerator", device, "--trainer.max_steps", steps)

    assert checkpoint("moved")["progress"]["step"] == 22
    assert figures("moved") == pytest.approx(figures("cpu"), rel=1e-4)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_a_model_from_the_gpu_scores_alike_on_either_device(arguments, precision):
    fit(*arguments, *CUDA, "--trainer.precision", precision, "--run_dir", "run")

    for device in ("cpu", "cuda"):
        assert lsm.load("run", device).evaluate() == pytest.approx(figures("run"), rel=0.03, abs=0.02)


# EM needs its objective on the host, to judge each leap.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("clvm", "clvm_complete", "clvm_variational")])
def test_the_host_never_waits_for_the_gpu_within_an_epoch(kind, cases, monkeypatch):
    batch_end, watched = Checkpointer.on_train_batch_end, []

    def watch_the_next_step(self, trainer, task, outputs, batch, index):
        batch_end(self, trainer, task)
        watched.append(task.progress.epoch > 0 and index + 2 < trainer.num_training_batches)
        torch.cuda.set_sync_debug_mode("warn" if watched[-1] else "default")
        assert trainer.datamodule.content[0].is_cuda

    monkeypatch.setattr(Checkpointer, "on_train_batch_end", watch_the_next_step)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(*cases[kind], *CUDA, "--trainer.log_every_n_steps", 10**6, "--trainer.max_epochs", 5, "--run_dir", "run")

    assert any(watched)
    assert {f"{item.filename}:{item.lineno}" for item in caught if "a synchronizing" in str(item.message)} == set()
