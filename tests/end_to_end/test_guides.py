"""The commands in the guides run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from lsm import cli
from tests.support import QUIET, ROOT


def follow(page, more=()):
    """Run a page's code blocks in order, with `more` options for each fit. Return the Python names."""
    names = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        _, _, module, *words = shlex.split(code.replace("\\\n", ""))
        getattr(cli, module.removeprefix("lsm."))([*words, *[*QUIET, *more] * (module == "lsm.fit")])
    return names


def test_the_guide_to_gppvae():
    pytest.importorskip("mlxtend")

    names = follow("docs/guides/gppvae.md", ["--model.epochs", "2"])

    assert names["answer"]["mean"].shape == (2, 28, 28)
    assert len(list(Path("predicted/predictions").glob("*.png"))) == 2
    assert Path("predicted/sweep.gif").exists()


def test_the_guide_to_clvm(real_data):
    shutil.copy(real_data / "mice_protein/Data_Cortex_Nuclear.csv", ".")

    names = follow("docs/guides/clvm.md")

    assert len(names["embedded"]) == 270
    guide = (ROOT / "docs/guides/clvm.md").read_text("utf-8")
    assert f"p = {names['model'].metrics['contrast_p_value']:.2g}" in guide
    assert all(name in guide for name in names["model"].ranked_features()["feature"][:3])


def test_the_guide_to_nri():
    edges = follow("docs/guides/nri.md", ["--model.edge_steps", "500", "--model.forecast_steps", "0"])["edges"]

    linked = edges[edges["type"] == 1]
    expected = {("pike", "bream"), ("bream", "perch"), ("pike", "roach")}
    assert set(zip(linked["sender"], linked["receiver"], strict=True)) == expected
    assert Path("forecast/forecast.npz").exists()
