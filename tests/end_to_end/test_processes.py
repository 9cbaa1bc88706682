import json
import os
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

from tests.support import QUIET, assert_same_weights, checkpoint, command, fit, history, start

EXACT = ["--trainer.precision", 64, "--trainer.max_steps", 20, "--trainer.log_every_n_steps", 4]


@pytest.mark.parametrize(
    ("kind", "processes", "batch_size"),
    [
        # Batches of two leave one of three processes with nothing.
        ("gppvae", 3, 2),
        ("gppvae", 2, 15),
        ("gppvae_published", 2, 15),
        ("clvm", 2, 51),
        ("clvm_complete", 3, 2),
        ("clvm_variational", 2, 51),
        ("clvm_vae", 3, 2),
        ("nri", 3, 2),
        # Larger batches reach the forecaster.
        ("nri", 2, 5),
        ("nri_paper", 3, 2),
    ],
)
def test_several_processes_give_the_result_of_one(kind, processes, batch_size, cases):
    arguments = [*cases[kind], *EXACT, "--data.batch_size", batch_size]
    fit(*arguments, "--run_dir", "one")

    command("lsm.fit", *QUIET, *arguments, "--run_dir", "several", "--trainer.devices", processes)

    assert_same_weights("one", "several", tolerance=1e-9)
    pd.testing.assert_frame_equal(history("one"), history("several"), rtol=1e-8)
    one, several = (json.loads(Path(name, "metrics.json").read_text()) for name in ("one", "several"))
    assert several == pytest.approx(one, rel=1e-7)


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_fails_and_says_how_to_resume(number, processes, cases):
    arguments = [*QUIET, *cases["nri"], "--model.epochs", 1000, "--trainer.devices", processes]
    process = start("lsm.fit", *arguments, "--run_dir", "run")
    wait_for("run/checkpoints/last.ckpt", process)

    process.send_signal(number)

    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert "python -m lsm.fit --resume run" in errors
    assert "Traceback" not in errors
    stop = ["--trainer.max_steps", checkpoint("run")["progress"]["step"] + 7]
    for run_dir in ("run", "straight"):
        (fit if processes == 1 else lambda *words: command("lsm.fit", *words))(*arguments, *stop, "--run_dir", run_dir)
    assert_same_weights("run", "straight")


def test_one_process_dying_ends_the_others(cases):
    import psutil

    process = start(
        "lsm.fit", *QUIET, *cases["nri"], "--model.epochs", 10**5, "--trainer.devices", 2, "--run_dir", "run"
    )
    wait_for("run/checkpoints/last.ckpt", process)

    os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGKILL)

    process.communicate(timeout=30)
    assert process.returncode != 0
    assert checkpoint("run")["progress"]["step"] > 0
