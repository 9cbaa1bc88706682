"""The two public image sets, as options for a GPPVAE preset."""

import numpy as np
from PIL import Image

from benchmarks.harness import real

HELD_OUT = {"data.test_fraction": 0.15, "data.val_fraction": 0.05}


def eth80():
    with np.load(real("eth80", "eth80_32x32.npz")) as file:
        objects, views = file["images"].shape[:2]
        arrays = {
            "samples": file["images"].reshape(-1, 32, 32, 3) / np.float32(255),
            "object": np.repeat(file["object_names"], views),
            "view": np.tile(file["view_angles"], (objects, 1)),
        }
    return {"data.path": arrays, "data.view_period": [None, 360], **HELD_OUT}


def coil20():
    return {"data.path": real("coil20"), "data.pattern": "obj{object}__{view}.png", "data.view_period": 72, **HELD_OUT}


def small_coil20():
    """At 32 x 32 pixels, so that the published schedule's 1,200 epochs take minutes."""
    objects, views = np.divmod(np.arange(20 * 72), 72)
    paths = (real("coil20", f"obj{which + 1}__{view}.png") for which, view in zip(objects, views, strict=True))
    samples = np.stack([Image.open(path).reduce(4) for path in paths]) / np.float32(255)
    return {"data.path": {"samples": samples, "object": objects + 1, "view": views}, "data.view_period": 72, **HELD_OUT}
