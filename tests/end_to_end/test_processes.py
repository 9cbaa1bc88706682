import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.processes import fit_on, free_port, wait_for
from tests.support import KINDS, QUIET, ROOT, assert_same_weights, checkpoint, command, fit, history, start

EXACT = ["--trainer.precision", 64, "--trainer.max_steps", 20, "--trainer.log_every_n_steps", 4]
# Batches of two leave one of three processes with nothing. EM takes a step a pass, so it gets fewer steps.
EMPTY_SHARDS = ["--data.batch_size", 2]
SLOW_WITH_SMALL_BATCHES = ("gppvae_published", "clvm", "clvm_variational")


def assert_same_run(first, second):
    assert_same_weights(first, second, tolerance=1e-9)
    pd.testing.assert_frame_equal(history(first), history(second), rtol=1e-8)
    one, other = (json.loads(Path(name, "metrics.json").read_text()) for name in (first, second))
    assert other == pytest.approx(one, rel=1e-7)
    for path in Path(first, "results").glob("*.csv"):
        tables = (pd.read_csv(Path(name, "results", path.name)) for name in (first, second))
        pd.testing.assert_frame_equal(*tables, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_several_processes_give_the_result_of_one(kind, processes, cases):
    arguments = [*QUIET, *cases[kind], *EXACT]
    if processes == 3:
        arguments += [*EMPTY_SHARDS, *["--trainer.max_epochs", 4] * (kind in SLOW_WITH_SMALL_BATCHES)]
    fit(*arguments, "--run_dir", "one")

    fit_on(processes, *arguments, "--run_dir", "several")

    assert_same_run("one", "several")


@pytest.mark.parametrize("kind", ["gppvae", "clvm_variational", "nri"])
def test_a_run_moves_between_process_counts(kind, cases):
    arguments = [*QUIET, *cases[kind], *EXACT]
    fit(*arguments, "--run_dir", "one")

    fit_on(2, *arguments, "--run_dir", "moved", "--trainer.max_steps", 7)
    fit(*arguments, "--run_dir", "moved", "--trainer.max_steps", 12)
    fit_on(3, *arguments, "--run_dir", "moved")

    assert_same_run("one", "moved")


def test_lightning_starts_the_processes_itself(cases):
    fit(*cases["gppvae"], *EXACT, "--run_dir", "one")

    command("lsm.fit", *QUIET, *cases["gppvae"], *EXACT, "--run_dir", "two", "--trainer.devices", 2)

    assert_same_run("one", "two")


def test_two_nodes_started_by_torchrun(cases):
    fit(*cases["nri"], *EXACT, "--run_dir", "one")
    launch = ["--nnodes", 2, "--nproc_per_node", 1, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    arguments = ["-m", "lsm.fit", *QUIET, *cases["nri"], *EXACT, "--run_dir", "two", "--trainer.num_nodes", 2]

    nodes = [start("torch.distributed.run", *launch, "--node_rank", node, *arguments) for node in range(2)]

    for node in nodes:
        errors = node.communicate(timeout=200)[1]
        assert node.returncode == 0, errors
    assert_same_run("one", "two")


SRUN = """#!/usr/bin/env bash
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks+=($!); done
for task in "${tasks[@]}"; do wait "$task"; status=$(( $? > status ? $? : status )); done
exit "$status"
"""


def test_the_slurm_script_saves_and_requeues_before_the_time_limit(cases, tmp_path):
    """Two small scripts stand in for srun and scontrol."""
    for name, script in {"srun": SRUN, "scontrol": '#!/usr/bin/env bash\necho "$@" > scontrol.log\n'}.items():
        Path(name).write_text(script)
        Path(name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NAME": "lsm", "JOB_NUM_NODES": 1, "NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in job.items()}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    # Lightning would resume from this, whichever job left it.
    Path("hpc_ckpt_1.ckpt").write_text("another job's")
    script = [ROOT / "cluster/fit.sbatch", *QUIET, *cases["nri"], "--model.epochs", "1000"]
    batch = subprocess.Popen(script, env=environment, stderr=subprocess.PIPE, text=True)
    wait_for("runs/slurm-7/checkpoints/last.ckpt")

    for task in psutil.Process(batch.pid).children()[0].children():
        task.send_signal(signal.SIGTERM)

    errors = batch.communicate(timeout=60)[1]
    assert batch.returncode == 143, errors
    assert Path("scontrol.log").read_text() == "requeue 7\n"
    assert checkpoint("runs/slurm-7")["progress"]["step"] > 0
