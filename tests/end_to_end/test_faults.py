"""What can happen to a running process."""

import functools
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.processes import Fit, fit_on, ranks, wait_for
from tests.support import QUIET, ROOT, assert_same_weights, checkpoint, contents, fit, history, start

KILLS = 20
ENDLESS = ["--model.epochs", 10**5]


def die_at(moment, count):
    """Send this process SIGKILL at the `count`th event of a kind, so that a failure can be repeated."""
    stages, package = [], str(ROOT / "lsm")

    def watch(frame, event, callee):
        nonlocal count
        ours = event == "call" and frame.f_code.co_filename.startswith(package)
        if ours and frame.f_code.co_name == "_save_if":
            stages.append(frame.f_locals["task"].stage())
        if moment == "saving":
            count -= event == "c_call" and callee is os.fsync
        elif moment == "between stages":
            count -= ours and bool(stages) and stages[0] != stages[-1]
        else:
            count -= ours and bool(stages)
        if not count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gppvae", "clvm", "nri"])
def test_after_kill_9_at_any_moment_the_same_command_ends_like_an_unbroken_run(kind, cases):
    arguments = [*QUIET, *cases[kind], "--checkpoint_seconds", 0]
    fit(*arguments, "--run_dir", "straight")
    chance = random.Random(kind)
    moments = [("between stages", chance.randint(1, 9)), ("between stages", chance.randint(30, 60))]
    moments += [("saving", chance.randint(1, 8)) for _ in range(5)]
    moments += [("anywhere", chance.randint(1, 900)) for _ in range(KILLS - len(moments))]
    chance.shuffle(moments)

    def check():
        for name in ("last", "best"):
            assert_same_weights("straight", "run", name=name)
        pd.testing.assert_frame_equal(history("straight"), history("run"), check_like=True)
        assert Path("run/metrics.json").read_text() == Path("straight/metrics.json").read_text()
        shutil.rmtree("run")

    for moment in moments:
        for _ in range(2):
            status, output = Fit(*arguments, "--run_dir", "run", before=functools.partial(die_at, *moment)).end()
            if status:
                break
            # The run ended first, so a new one takes this kill.
            check()
        assert status == -signal.SIGKILL, output
    Fit(*arguments, "--run_dir", "run").succeed()
    check()


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_fails_and_says_how_to_resume(number, processes, cases):
    arguments = [*QUIET, *cases["nri"], *ENDLESS]
    running = ranks(processes, *arguments, "--run_dir", "run")
    wait_for("run/checkpoints/last.ckpt")

    running[-1].send(number)

    status, output = running[0].end()
    assert status == 128 + number
    assert "python -m lsm.fit --resume run" in output
    assert "Traceback" not in output + running[-1].end()[1]
    stop = ["--trainer.max_steps", checkpoint("run")["progress"]["step"] + 7]
    for run_dir in ("run", "straight"):
        fit_on(processes, *arguments, *stop, "--run_dir", run_dir)
    assert_same_weights("run", "straight")


def test_a_long_epoch_is_saved_by_the_clock(cases):
    running = Fit(*QUIET, *cases["nri"], "--data.epoch_steps", 10**5, "--checkpoint_seconds", 0.2, "--run_dir", "run")
    wait_for("run/checkpoints/last.ckpt")

    running.send(signal.SIGKILL)

    progress = checkpoint("run")["progress"]
    assert (progress["epoch"], progress["batch"] > 0) == (0, True)


@pytest.mark.parametrize("dying", [0, 1])
def test_one_process_dying_ends_the_other_with_a_plain_message(dying, cases):
    running = ranks(2, *QUIET, *cases["nri"], *ENDLESS, "--run_dir", "run")
    wait_for("run/checkpoints/last.ckpt")

    running[dying].send(signal.SIGKILL)

    status, output = running[1 - dying].end(timeout=30)
    assert status == 1
    assert "error: Another process of this run stopped" in output
    assert "Traceback" not in output
    assert checkpoint("run")["progress"]["step"] > 0


def test_ctrl_c_reaches_all_the_processes_that_lightning_started_and_leaves_none(cases):
    process = start("lsm.fit", *QUIET, *cases["nri"], *ENDLESS, "--trainer.devices", 2, "--run_dir", "run")
    wait_for("run/checkpoints/last.ckpt")
    children = psutil.Process(process.pid).children()

    os.killpg(process.pid, signal.SIGINT)

    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.count("--resume run")) == (130, 1)
    assert "Traceback" not in errors
    assert [child for child in psutil.wait_procs(children, 5)[1] if child.status() != psutil.STATUS_ZOMBIE] == []


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(("room", "file"), [(20_000, ".ckpt"), (1000, "config.yaml")])
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(room, file, cases):
    fit(*cases["nri"], "--run_dir", "straight")
    fit(*cases["nri"], "--run_dir", "run", "--trainer.max_epochs", 2)
    before, again = contents("run/checkpoints"), [*QUIET, *cases["nri"], "--run_dir", "run"]

    status, output = Fit(*again, before=functools.partial(limit_files, room)).end()

    assert status == 1
    assert f"{file}: File too large. What was saved before is intact" in output
    assert contents("run/checkpoints") == before
    fit(*again)
    assert_same_weights("straight", "run")


@pytest.mark.parametrize("kind", ["gppvae", "clvm_vae", "nri_paper"])
def test_a_run_that_diverges_says_so_and_keeps_finite_weights(kind, cases):
    arguments = [*QUIET, *cases[kind], "--model.learning_rate", 1e12, "--checkpoint_seconds", 0, "--run_dir", "run"]

    status, output = Fit(*arguments).end()

    assert status == 1
    assert "The last checkpoint is from before that" in output
    assert all(weight.isfinite().all() for weight in checkpoint("run")["state_dict"].values())


def test_a_second_job_is_kept_out_of_a_folder_until_the_first_is_dead(cases):
    arguments = [*QUIET, *cases["nri"], *ENDLESS, "--run_dir", "run"]
    first = Fit(*arguments)
    wait_for("run/checkpoints/last.ckpt")

    status, output = Fit(*arguments).end()
    first.send(signal.SIGKILL)
    first.end()

    assert (status, "Another job is writing to run" in output) == (2, True)
    Fit(*arguments, "--trainer.max_steps", checkpoint("run")["progress"]["step"] + 1).succeed()
