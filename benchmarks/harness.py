"""Running the real command, with its time and peak memory, and printing tables."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil


def real(*parts):
    if "LSM_DATA" not in os.environ:
        sys.exit("Set LSM_DATA to the folder of public data sets that docs/benchmarks.md describes.")
    return Path(os.environ["LSM_DATA"]).joinpath(*parts)


def arguments(description, cases, seeds=(0, 1, 2)):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
    parser.add_argument("--jobs", type=int, default=1, help="fits at a time; the cores are divided between them")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help="where the runs are kept")
    chosen = parser.parse_args()
    if unknown := set(chosen.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()!r}")
    chosen.cases = chosen.cases or list(cases)
    if chosen.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // chosen.jobs))
    chosen.output.mkdir(parents=True, exist_ok=True)
    chosen.output = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=chosen.output))
    return chosen


def as_flags(options, folder):
    """Turn options into flags, saving arrays and tables as a user would."""
    flags = []
    for name, value in options.items():
        if isinstance(value, dict):
            np.savez(path := folder / f"{name}.npz", **value)
        elif isinstance(value, np.ndarray):
            np.save(path := folder / f"{name}.npy", value)
        elif isinstance(value, pd.DataFrame):
            value.to_csv(path := folder / f"{name}.csv", index=False)
        else:
            path = value if isinstance(value, str | Path) else json.dumps(value)
        flags += [f"--{name}", str(path)]
    return flags


def python(*words):
    """Run Python with W&B offline. Return its `seconds`, and its peak memory in `gigabytes`."""
    environment = {**os.environ, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryFile("w+") as log:
        started = time.monotonic()
        process = psutil.Popen([sys.executable, *map(str, words)], env=environment, stdout=log, stderr=log)
        peak = peak_memory(process, lambda: process.poll() is None)
        seconds = time.monotonic() - started
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read())
    return {"seconds": seconds, "gigabytes": peak / 1e9}


def peak_memory(process, running):
    peak = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while running():
            # Pages of a mapped file count as resident, but the system can drop them at any time.
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
    return peak


def fit(preset, run_dir, seed=0, **options):
    """Run lsm.fit. Return its metrics, with the time and the memory of the whole command."""
    with tempfile.TemporaryDirectory() as inputs:
        flags = as_flags({"config": preset, "run_dir": run_dir, "seed_everything": seed, **options}, Path(inputs))
        cost = python("-m", "lsm.fit", *flags)
    return json.loads(Path(run_dir, "metrics.json").read_text()) | cost


def tabulate(chosen, measure):
    """Call `measure(case, seed, run_dir)` for each pair, and print each figure's mean and range by case."""

    def one(case, seed):
        figures = measure(case, seed, chosen.output / f"{case}-{seed}")
        print(case, seed, " ".join(f"{name}={value:.6g}" for name, value in figures.items()), flush=True)
        return {"case": case, "seed": seed, **figures}

    with ThreadPoolExecutor(chosen.jobs) as pool:
        jobs = [pool.submit(one, case, seed) for seed in chosen.seeds for case in chosen.cases]
        table = pd.DataFrame([job.result() for job in jobs])
    table.to_csv(chosen.output / "figures.csv", index=False)
    summary = table.drop(columns="seed").melt("case").dropna().groupby(["case", "variable"], sort=False)["value"]
    print(
        summary.agg(["mean", "min", "max"])
        .sort_index(level=0, sort_remaining=False)
        .to_string(float_format="{:.5g}".format)
    )
    return table


def pick(figures, *names):
    return {name: figures[name] for name in (*names, "seconds", "gigabytes") if name in figures}
