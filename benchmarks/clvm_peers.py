"""The time of a Gaussian fit beside the `contrastive` and `pcpca` packages, on the same planted data.

Each fit runs in a process of its own, and is timed without its imports. The peers need an environment:

    python -m venv /tmp/peers && /tmp/peers/bin/pip install contrastive==1.2.0 pcpca==0.4
    python -m benchmarks.clvm_peers /tmp/peers/bin/python
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.clvm_data import planted

CASES = {"tall": (100_000, 500, 0.0), "wide": (200, 5_000, 0.0), "gaps": (500, 100, 0.2)}
TIMED = """
import sys, time, numpy as np
{imports}
x, y = np.load(sys.argv[1]), np.load(sys.argv[2])
started = time.perf_counter()
{fit}
print(time.perf_counter() - started)
"""
OURS = (
    "import lsm, lsm.run, lsm.clvm.task, lsm.clvm.results",
    "lsm.train('clvm/gaussian', target=x, background=y, shared_dim=10, enable_progress_bar=False)",
)
CONTRASTIVE = (
    "from contrastive import CPCA",
    # Its default of 1,000 fails where there are fewer rows than that.
    "model = CPCA(); model.fit(x, y, min(1000, 2 * len(x) - 1)); model.transform(x)",
)
PCPCA = ("from pcpca import PCPCA", "PCPCA(n_components=2).fit((x - x.mean(0)).T, (y - y.mean(0)).T)")
PCPCA_GAPS = ("from pcpca import PCPCA", "PCPCA(n_components=2).gradient_descent_missing_data(x.T, y.T)")


def seconds(python, code, files, limit):
    script = TIMED.format(imports=code[0], fit=code[1])
    try:
        output = subprocess.run(
            [python, "-c", script, *files], stdout=subprocess.PIPE, check=True, timeout=limit
        ).stdout
    except subprocess.TimeoutExpired:
        return f"over {limit} s"
    return f"{float(output.split()[-1]):.2f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has the peers")
    parser.add_argument("--limit", type=int, default=120, help="seconds after which a fit is stopped")
    chosen = parser.parse_args()
    for name, (rows, features, gaps) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{role}.npy") for role in ("target", "background")]
            for path, values in zip(files, planted(rows, features, gaps=gaps), strict=False):
                np.save(path, values)
            peers = {"pcpca": PCPCA_GAPS} if gaps else {"contrastive": CONTRASTIVE, "pcpca": PCPCA}
            times = {"lsm": seconds(sys.executable, OURS, files, chosen.limit)}
            times |= {peer: seconds(chosen.python, code, files, chosen.limit) for peer, code in peers.items()}
        print(f"{name}, {rows:,} x {features:,} a set:", ", ".join(f"{who} {time}" for who, time in times.items()))
