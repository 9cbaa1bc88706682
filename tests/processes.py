"""Real processes that run a command. They are forked from one that has imported torch, which saves seconds each."""

import multiprocessing
import os
import socket
import sys
import time
import uuid
from pathlib import Path

from lsm import cli, presets

CONTEXT = multiprocessing.get_context("forkserver")
MODULES = {f"lsm.{path.split(':')[0]}" for path in (*presets.TASKS.values(), *presets.DATASETS.values())}
CONTEXT.set_forkserver_preload(["lsm.run", *MODULES, *(f"lsm.{family}.results" for family in presets.FITTED)])


def _run(arguments, folder, environment, log, before):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if before:
        before()
    sys.argv = ["lsm.fit", *arguments]
    cli.main(cli.fit)


class Fit:
    """`lsm.fit` in a process of its own, which first calls `before`."""

    def __init__(self, *arguments, before=None, **environment):
        self.log = Path(f"{uuid.uuid4().hex}.log").absolute()
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        details = [str(word) for word in arguments], Path.cwd(), environment, self.log, before
        self.process = CONTEXT.Process(target=_run, args=details, daemon=True)
        self.process.start()

    def end(self, timeout=120):
        """Return the exit status, and all that was printed."""
        self.process.join(timeout)
        status = self.process.exitcode
        self.process.kill()
        return status, self.log.read_text()

    def succeed(self):
        status, output = self.end()
        assert status == 0, output
        return output

    def send(self, signal_number):
        os.kill(self.process.pid, signal_number)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ranks(count, *arguments):
    """Start the processes of one run, with the environment that torchrun would give them."""
    shared = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GROUP_RANK": 0}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return [Fit(*arguments, "--trainer.devices", count, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(count)]


def fit_on(count, *arguments):
    for rank in ranks(count, *arguments):
        rank.succeed()


def wait_for(path):
    deadline = time.monotonic() + 120
    while not Path(path).exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
