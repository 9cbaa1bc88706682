import gzip
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from lsm.errors import InputError
from lsm.io.arrays import check_numbers, read_array
from lsm.io.images import match_files, read_images

ARRAY = np.arange(6, dtype=np.uint8).reshape(2, 3)


def test_each_format_gives_the_array():
    np.save("a.npy", ARRAY)
    np.savez("a.npz", anything=ARRAY)
    savemat("a.mat", {"anything": ARRAY})
    Path("a-idx2-ubyte.gz").write_bytes(gzip.compress(bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, *range(6)])))

    for name in ("a.npy", "a.npz", "a.mat", "a-idx2-ubyte.gz"):
        np.testing.assert_array_equal(read_array(name, "--data.target"), ARRAY)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_pickle_is_refused_and_not_run():
    np.savez("a.npz", values=np.array([Trap()]))

    with pytest.raises(InputError, match="never loaded"):
        read_array("a.npz", "--data.target")
    assert not Path("sprung").exists()


def test_damaged_missing_and_infinite_arrays_are_named():
    np.savez("whole.npz", values=ARRAY)
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:100])

    with pytest.raises(InputError, match=r"cut\.npz cannot be read"):
        read_array("cut.npz", "--data.target")
    with pytest.raises(InputError, match=r"Did you mean 'whole\.npz'"):
        read_array("hole.npz", "--data.target")
    with pytest.raises(InputError, match=r"infinite at index \[0, 2\]"):
        check_numbers(np.array([[np.nan, 1, -np.inf]]), "a")


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "LA"])
def test_a_grey_image_is_the_same_however_it_was_saved(mode):
    Image.fromarray(ARRAY).save("a.png")
    Image.fromarray(ARRAY).convert(mode).save("b.png")

    np.testing.assert_array_equal(read_images([Path("a.png"), Path("b.png")]), [ARRAY, ARRAY])


def test_mixed_sizes_and_unreadable_images_are_named():
    Image.fromarray(ARRAY).save("a.png")
    Image.fromarray(ARRAY.T).save("b.png")
    Path("c.png").write_text("no image")

    with pytest.raises(InputError, match=r"b\.png is 2 x 3"):
        read_images([Path("a.png"), Path("b.png")])
    with pytest.raises(InputError, match=r"c\.png cannot be read"):
        read_images([Path("a.png"), Path("c.png")])


def test_a_pattern_gives_fields_in_natural_order():
    for name in ("o[10]_5.png", "o[2]_15.PNG", "notes.txt", "._o[2]_15.png"):
        Path(name).touch()

    _, fields, unmatched = match_files(Path(), "o[{object}]_{view}.png")

    assert (fields, unmatched) == ([{"object": "2", "view": "15"}, {"object": "10", "view": "5"}], 1)
