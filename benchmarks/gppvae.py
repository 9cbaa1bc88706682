"""The default GPPVAE: held-out error and intervals on rotated MNIST, eth80 and coil20."""

from benchmarks import gppvae_data, harness

CASES = {
    "mnist": lambda: ("gppvae/rotated_mnist", {}),
    "mnist_short": lambda: ("gppvae/rotated_mnist", {"model.epochs": 12}),
    "mnist_shortest": lambda: ("gppvae/rotated_mnist", {"model.epochs": 4}),
    "eth80": lambda: ("gppvae/default", gppvae_data.eth80()),
    "coil20": lambda: ("gppvae/default", gppvae_data.coil20()),
}


def measure(case, seed, run_dir):
    preset, options = CASES[case]()
    figures = harness.fit(preset, run_dir, seed, **options, **{"data.seed": seed})
    figures["over_additive"] = figures["mse"] / figures["mse_additive"]
    return harness.pick(figures, "mse", "over_additive", "crps", "coverage_90", "coverage_90_foreground")


if __name__ == "__main__":
    harness.tabulate(harness.arguments(__doc__, CASES), measure)
