"""The time and peak memory of all that users call, on a small input, a usual one and one ten times that."""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

import lsm
from benchmarks import harness, interface_data
from lsm import report
from lsm.training.run_folder import RunFolder

SCALES = {"small": 1, "usual": 10, "large": 100}
FAMILIES = {"gppvae": interface_data.stripes, "clvm": interface_data.assays, "nri": interface_data.flock}
METHODS = {
    "gppvae": lambda folder: {"encode": (), "predict_views": (folder / "query.csv",), "sweep": (0,)},
    "clvm": lambda folder: {"embed": (), "impute": (), "denoise": (), "ranked_features": ()},
    "nri": lambda folder: {"edges": (), "forecast": ()},
}
# A call is timed without the imports, and its memory is that of a process that has made them.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["__main__", "anndata", "lsm.run", *(f"lsm.{name}.results" for name in FAMILIES)])


def _time(prepare, seconds):
    call = prepare()
    started = time.perf_counter()
    call()
    seconds.value = time.perf_counter() - started


def alone(prepare, *arguments):
    """In a new process, time the function that `prepare` returns."""
    seconds = CONTEXT.Value("d")
    child = CONTEXT.Process(target=_time, args=(functools.partial(prepare, *arguments), seconds))
    child.start()
    peak = harness.peak_memory(psutil.Process(child.pid), child.is_alive)
    child.join()
    if child.exitcode:
        raise RuntimeError(f"{prepare.__name__}{arguments} failed")
    return {"seconds": seconds.value, "gigabytes": peak / 1e9}


def loading(run):
    return lambda: lsm.load(run)


def method(run, name, arguments):
    return functools.partial(getattr(lsm.load(run), name), *arguments)


def reporting(run):
    fitted, folder = lsm.load(run), RunFolder(run)
    data = fitted.read()
    files = fitted.results(data)

    def write():
        pictures = [*fitted.pictures(data, files), report.training_picture(folder.history, fitted.task)]
        report.write(folder, fitted, data, fitted.verdict(fitted.metrics), pictures, files)

    return write


def reading(path):
    return functools.partial(interface_data.READERS[path.name][1], path)


def family(name, scale, folder):
    arguments, run = FAMILIES[name](scale, folder), folder / "run"
    yield "fit, to epoch 2", harness.python("-m", "lsm.fit", *arguments, "--run_dir", run, "--trainer.max_epochs", 2)
    yield "resume, to the end", harness.python("-m", "lsm.fit", "--resume", run, "--trainer.max_epochs", -1)
    yield "evaluate", harness.python("-m", "lsm.evaluate", run)
    request = {"gppvae": ["--data.query", folder / "query.csv"], "clvm": [], "nri": ["--horizon", 20]}[name]
    yield "predict", harness.python("-m", "lsm.predict", run, "--output", folder / "predicted", *request)
    yield "load", alone(loading, run)
    yield "plots and report", alone(reporting, run)
    for method_name, method_arguments in METHODS[name](folder).items():
        yield method_name, alone(method, run, method_name, method_arguments)


def readers(_, scale, folder):
    frame = interface_data.numbers(scale)
    for name, (write, _) in interface_data.READERS.items():
        write(frame, folder / name)
        yield name, alone(reading, folder / name)


def start_up(_, scale, folder):
    if scale > 1:
        return
    mistyped = "import sys, lsm.cli; sys.argv[1:] = '--config', 'nri/sprungs'; sys.exit = id; lsm.cli.main(lsm.cli.fit)"
    commands = {
        "--help": ["-m", "lsm.fit", "--help"],
        "a mistyped preset": ["-c", mistyped],
        "import torch and Lightning": ["-c", "import torch, pytorch_lightning"],
        "a whole cLVM fit": ["-m", "lsm.fit", *interface_data.assays(1, folder)],
    }
    for name, words in commands.items():
        folders = (["--run_dir", folder / str(trial)] * ("fit" in name) for trial in range(3))
        yield name, pd.DataFrame([harness.python(*words, *where) for where in folders]).median().to_dict()


if __name__ == "__main__":
    groups = {"start": start_up, **dict.fromkeys(FAMILIES, family), "readers": readers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), help=f"any of {', '.join(groups)}")
    parser.add_argument("--sizes", nargs="+", choices=SCALES, default=list(SCALES))
    chosen, cells = parser.parse_args(), {}
    os.environ["WANDB_MODE"] = "offline"
    for group in chosen.groups:
        for size in chosen.sizes:
            with tempfile.TemporaryDirectory() as scratch:
                for call, cost in groups[group](group, SCALES[size], Path(scratch)):
                    cells.setdefault((group, call), {})[size] = "{seconds:.2f} s, {gigabytes:.2f} GB".format(**cost)
    print(pd.DataFrame(cells).T.fillna("").to_string())
