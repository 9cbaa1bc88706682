import json
from pathlib import Path

import pytest

import lsm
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
