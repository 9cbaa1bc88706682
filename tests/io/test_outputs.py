from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lsm.io import outputs

TEXTS = ["plain", "a,b", 'say "so"', "two\nlines", "null", "007", "遺伝子", "],[", " padded ", None]


@pytest.mark.parametrize("seed", range(20))
def test_a_table_reads_back_as_that_of_pandas_does(seed, monkeypatch):
    monkeypatch.setattr(outputs, "WRITTEN_VALUES", 20)
    random, rows = np.random.default_rng(seed), seed % 4 * 7
    numbers = random.normal(size=rows) * 10.0 ** random.integers(-30, 30, rows)
    columns = {
        "text": [TEXTS[index] for index in random.integers(len(TEXTS), size=rows)],
        'whole, "quoted"': random.integers(-5, 5, rows),
        "flag": random.random(rows) < 0.5,
        "single": numbers.astype(np.float32),
        "double": numbers,
        "gaps": np.where(random.random(rows) < 0.3, np.nan, numbers),
    }
    frame = pd.DataFrame({name: columns[name] for name in random.permutation(list(columns))[: 2 + seed % 5].tolist()})
    frame.to_csv("theirs.csv", index=False)

    outputs.write_table(frame, Path("ours.csv"))

    exactly = {"keep_default_na": False, "na_values": [""], "float_precision": "round_trip"}
    ours, theirs = (pd.read_csv(name, **exactly) for name in ("ours.csv", "theirs.csv"))
    pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
