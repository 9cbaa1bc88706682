"""The comparison of Casale et al. (2018): four methods at the published sizes, with its plots.

On eth80 and coil20, which stand in for the faces, objects and views both have learned features.
LIVAE gets the true angles.
"""

import numpy as np
import pandas as pd
import torch

import lsm
from benchmarks import gppvae_data, harness
from lsm.gppvae import plots
from lsm.plotting import image_grid, new_figure

METHODS = ("paper_joint", "paper_dis", "cvae", "livae")
DATA = {"mnist": dict, "eth80": gppvae_data.eth80, "coil20": gppvae_data.small_coil20}
SHOWN = 10


def options_for(name, method):
    options = DATA[name]()
    if name != "mnist" and method != "livae":
        options |= {"data.learn_view_features": True}
    return options


def measure(case, seed, run_dir):
    name, method = case.split("-")
    return harness.pick(
        harness.fit(f"gppvae/{method}", run_dir, seed, **options_for(name, method)), "mse", "mse_additive"
    )


@torch.no_grad()
def draw(name, runs, folder):
    strips, spreads = {}, {}
    for method, fitted in runs.items():
        data = fitted.read(path=DATA[name]().get("data.path"))
        rows = data.rows("test")
        shown = data.fetch(rows[np.linspace(0, len(rows) - 1, SHOWN).astype(int)])
        strips |= {"truth": shown.samples.numpy(), method: fitted.task.predict_mean(shown).numpy()}
        mean, log_std = fitted.task.encode(data.fetch(rows))
        spreads[method] = mean.flatten(), (2 * log_std).exp().flatten()
    image_grid(strips).savefig(folder / f"{name}-predictions.png")
    errors = pd.Series({method: fitted.metrics["mse"] for method, fitted in runs.items()}).sort_values()
    plots.errors(errors.to_dict()).savefig(folder / f"{name}-errors.png")

    figure, panels = new_figure(2)
    # The encoder of `dis` is the plain VAE's.
    for method, label in (("paper_dis", "VAE"), ("paper_joint", "GPPVAE")):
        for axes, values, title in zip(panels, spreads[method], ("posterior mean", "posterior variance"), strict=True):
            axes.hist(values.numpy(), bins=60, alpha=0.6, density=True, label=label)
            axes.set_xlabel(title)
    panels[0].legend(frameon=False)
    figure.savefig(folder / f"{name}-posteriors.png")
    print(f"{name}: {' < '.join(errors.index)}. Each run's plots/covariances.png has its learned covariances.")


if __name__ == "__main__":
    chosen = harness.arguments(__doc__, DATA, seeds=[0])
    names, chosen.cases = chosen.cases, [f"{name}-{method}" for method in METHODS for name in chosen.cases]
    harness.tabulate(chosen, measure)
    for name in names:
        runs = {method: lsm.load(chosen.output / f"{name}-{method}-{chosen.seeds[0]}") for method in METHODS}
        draw(name, runs, chosen.output)
    print(f"Plots: {chosen.output}")
