"""The contrastive models beside `contrastive`, `pcpca` and scvi-tools' contrastiveVI, on the same data.

Each fit runs in a process of its own, and is timed without its imports. The peers need an environment:

    python -m venv peers && peers/bin/pip install contrastive==1.2.0 pcpca==0.4 scvi-tools==1.4.2
    python -m benchmarks.clvm_peers peers/bin/python
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import clvm_data
from lsm.clvm.count_data import CountData

PLANTED = {"tall": (100_000, 500, 0.0), "wide": (200, 5_000, 0.0), "gaps": (500, 100, 0.2)}
TIMED = """
import sys, time, numpy as np
{imports}
x, y, *rest = np.load(sys.argv[1]).values()
started = time.perf_counter()
{fit}
seconds = time.perf_counter() - started
figure = ""
{score}
print(f"\\n{{seconds:.2f}} s {{figure}}")
"""
OUR_IMPORTS = "import lsm, lsm.run, lsm.clvm.task, lsm.clvm.count_task, lsm.clvm.results"
GAUSSIAN = {
    "lsm": (
        OUR_IMPORTS,
        "model = lsm.train('clvm/gaussian', target=x, background=y, shared_dim=10, enable_progress_bar=False)",
        "assert model.metrics['converged']",
    ),
    "contrastive": (
        "from contrastive import CPCA",
        # Its default of 1,000 fails where there are fewer rows than that.
        "model = CPCA(); model.fit(x, y, min(1000, 2 * len(x) - 1)); model.transform(model.fg)",
        "",
    ),
    "pcpca": ("from pcpca import PCPCA", "PCPCA(n_components=2).fit((x - x.mean(0)).T, (y - y.mean(0)).T)", ""),
}
WITH_GAPS = {
    "lsm": GAUSSIAN["lsm"],
    "pcpca": ("from pcpca import PCPCA", "PCPCA(n_components=2).gradient_descent_missing_data(x.T, y.T)", ""),
}
# Both get the same genes and training cells, and are scored on the same held-out stimulated cells.
COUNTS = {
    "lsm": (
        OUR_IMPORTS,
        "model = lsm.train('clvm/counts', target=x, background=y, target_dim=10, shared_dim=10, test_fraction=0, "
        "enable_progress_bar=False)",
        "assert len(model.loadings()) == x.shape[1]\n"
        "figure = model.evaluate(target=rest[0])['reconstruction_log_likelihood']",
    ),
    "contrastiveVI": (
        "import anndata, torch, scvi; from scvi.external import ContrastiveVI; scvi.settings.seed = 0",
        "cells = anndata.AnnData(np.concatenate([x, y])); ContrastiveVI.setup_anndata(cells)\n"
        "model = ContrastiveVI(cells, n_salient_latent=10, n_background_latent=10)\n"
        "model.train(list(range(len(x), len(cells))), list(range(len(x))), max_epochs=150, enable_progress_bar=False)",
        "module, counts = model.module.eval(), torch.from_numpy(rest[0]); batch = torch.zeros(len(counts), 1).long()\n"
        "latents = module._generic_inference(counts, batch)\n"
        "out = module._generic_generative(latents['z'], latents['s'], latents['library'], batch)\n"
        "figure = -module.reconstruction_loss(counts, out['px_rate'], out['px_r'], out['px_dropout']).mean().item()",
    ),
}


def blood_cells():
    options = {name.removeprefix("data."): value for name, value in clvm_data.blood_cells().items()}
    data = CountData(**options, val_fraction=0, test_fraction=0.2).load()
    parts = (True, "train"), (False, "train"), (True, "test")
    counts = [data.fetch(data.set_rows(*part)).values.numpy() for part in parts]
    # A gene in only a few cells may have none in lsm's training part, and lsm would leave it out of the score.
    common = np.count_nonzero(np.concatenate(counts[:2]), axis=0) >= 5
    return [part[:, common] for part in counts]


def outcome(python, code, file, limit):
    script = TIMED.format(**dict(zip(("imports", "fit", "score"), code, strict=True)))
    try:
        finished = subprocess.run([python, "-c", script, file], stdout=subprocess.PIPE, check=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return f"over {limit} s"
    return finished.stdout.decode().splitlines()[-1].strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has the peers")
    parser.add_argument("cases", nargs="*", default=[*PLANTED, "counts"])
    parser.add_argument("--limit", type=int, default=300, help="seconds after which a fit is stopped")
    parser.add_argument("--repeats", type=int, default=1)
    chosen = parser.parse_args()
    for case in chosen.cases:
        if case == "counts":
            arrays, rivals = blood_cells(), COUNTS
        else:
            rows, features, gaps = PLANTED[case]
            arrays, rivals = clvm_data.planted(rows, features, gaps=gaps)[:2], WITH_GAPS if gaps else GAUSSIAN
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder, "sets.npz"), *arrays)
            for name, code in rivals.items():
                python = sys.executable if name == "lsm" else chosen.python
                trials = [outcome(python, code, file, chosen.limit) for _ in range(chosen.repeats)]
                print(case, name, ", ".join(trials), flush=True)
