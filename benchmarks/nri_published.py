"""The published NRI: that a small setting of it learns, and the time of a step at the published sizes."""

import pandas as pd

from benchmarks import harness

STEPS = 12


def measure(case, seed, run_dir):
    if case == "paper_small":
        return harness.pick(harness.fit("nri/paper_small", run_dir, seed), "edge_accuracy", "forecast_mse_scaled")
    options = {
        "data.simulations": 150,
        "data.val_fraction": 0.06,
        "data.test_fraction": 0.087,
        "data.epoch_steps": STEPS,
    }
    options |= {"model.epochs": 1, "trainer.log_every_n_steps": 1, "model.use_bfloat16": not case.endswith("float32")}
    harness.fit(f"nri/{case.removesuffix('_float32')}", run_dir, seed, **options)
    return {"step_seconds": 128 / pd.read_csv(run_dir / "metrics.csv")["train/rows_per_second"].median()}


if __name__ == "__main__":
    cases = ["paper_small", "paper_mlp", "paper_rnn", "paper_mlp_float32", "paper_rnn_float32"]
    harness.tabulate(harness.arguments(__doc__, cases, seeds=[0]), measure)
