"""The default NRI on the three simulators, on systems that no preset has, and on real tracks."""

import functools

import numpy as np
import torch

import lsm
from benchmarks import harness
from benchmarks.nri_data import NEW_SYSTEMS, REAL_TRACKS
from lsm.nri.simulators import simulate

SIMULATED = [f"{system}_{objects}" for objects in (5, 10) for system in ("springs", "charged", "kuramoto")]
DIRECTED = [f"{case}_directed" for case in SIMULATED]
FORECASTS = ("forecast_mse", "forecast_mse_no_edges", "forecast_mse_constant_velocity", "forecast_coverage_90")
EDGES = ("edge_accuracy", "edge_calibration_error", "edge_stability", "edge_auroc", "edge_auroc_linear")


@functools.cache
def published_scale(system):
    """Return half of each feature's range over 50,000 simulations, the unit of the published errors."""
    states = simulate(system, 50_000, 5, 49, seed=1).states
    return ((states.amax((0, 1, 2)) - states.amin((0, 1, 2))) / 2).numpy()


def published_errors(system, run_dir):
    """Forecast 2,000 new simulations, as a few rare wall bounces or encounters decide the mean."""
    states = simulate(system, 2000, 5, 69, seed=2).states.numpy()
    fitted = lsm.load(run_dir)
    with torch.no_grad():
        parts = [fitted.task.predict(past, 20)[:, -1] for past in torch.from_numpy(states[:, :49]).split(100)]
    forecasts = {"published_mse": torch.cat(parts).numpy(), "published_mse_last_frame": states[:, 48]}
    return {
        name: np.square((value - states[:, -1]) / published_scale(system)).mean() for name, value in forecasts.items()
    }


def measure(case, seed, run_dir):
    if case not in SIMULATED + DIRECTED:
        options = (NEW_SYSTEMS | REAL_TRACKS)[case]()
        if isinstance(options["data.path"], dict) and "edges" in options["data.path"]:
            # These test the edges, which are final before the forecaster starts.
            options["model.forecast_steps"] = 0
        return harness.pick(harness.fit("nri/default", run_dir, seed, **options), *EDGES, *FORECASTS)
    system, objects, *directed = case.split("_")
    options = {"data.objects": int(objects), "data.seed": seed, "model.symmetric": not directed}
    if directed or objects == "10":
        # The edges are final before the forecaster starts, and no forecast is published for these.
        options["model.forecast_steps"] = 0
    elif system == "charged":
        # The preset ends within five minutes, and this target allows ten.
        options["model.forecast_steps"] = 5000
    figures = harness.pick(harness.fit(f"nri/{system}", run_dir, seed, **options), *EDGES[:2], *FORECASTS)
    return figures | (published_errors(system, run_dir) if objects == "5" and not directed else {})


if __name__ == "__main__":
    harness.tabulate(harness.arguments(__doc__, [*SIMULATED, *DIRECTED, *NEW_SYSTEMS, *REAL_TRACKS]), measure)
