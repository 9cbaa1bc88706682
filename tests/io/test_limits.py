import gzip
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lsm.errors import InputError
from lsm.io.arrays import read_array
from lsm.io.images import read_images
from lsm.io.tables import TableFormat, read_table


def test_input_past_the_memory_is_refused_by_name_however_small_its_file(monkeypatch):
    for module in ("lsm.memory", "lsm.io.files"):
        monkeypatch.setattr(f"{module}.installed_memory", lambda: 10**6)
    Path("rows.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 10**5))
    np.savez_compressed("zeros.npz", np.zeros(10**6))
    Image.new("L", (500, 500)).save("black.png")

    with pytest.raises(InputError, match=r"Reading rows.csv.gz needs"):
        read_table("rows.csv.gz", "", TableFormat())
    with pytest.raises(InputError, match=r"Reading zeros.npz needs"):
        read_array("zeros.npz", "")
    with pytest.raises(InputError, match=r"Reading 3 images like black.png needs"):
        read_images([Path("black.png")] * 3)
