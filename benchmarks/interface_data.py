"""Inputs of any size for the timing of the interfaces. No default was chosen on them."""

import numpy as np
import pandas as pd
from PIL import Image
from scipy import io, sparse

from benchmarks.clvm_data import planted
from lsm.io.arrays import read_array
from lsm.io.images import match_files, read_images
from lsm.io.matrices import read_matrix
from lsm.io.tables import TableFormat, read_table

VIEWS, OBJECTS, FRAMES, COLUMNS = 10, 7, 60, 100


def stripes(scale, folder):
    """300 * scale colour images of stripes, which turn with the view."""
    random, grid = np.random.default_rng(0), np.linspace(-1, 1, 24, dtype=np.float32)
    which, view = np.divmod(np.arange(300 * scale), VIEWS)
    angle = (np.pi * view / VIEWS).astype(np.float32)[:, None, None]
    colour, pitch = random.random((30 * scale, 1, 1, 3), np.float32), random.uniform(2, 6, (30 * scale, 1, 1))
    waves = np.cos(pitch[which].astype(np.float32) * (grid * np.cos(angle) + grid[:, None] * np.sin(angle)))
    samples = (127 * colour[which] * (1 + waves[..., None])).astype(np.uint8)
    np.savez(folder / "stripes.npz", samples=samples, object=which, view=view)
    pd.DataFrame({"object": which, "view": view + 0.5})[:: VIEWS // 2].to_csv(folder / "query.csv", index=False)
    return ["--config", "gppvae/default", "--data.path", folder / "stripes.npz", "--model.epochs", 3]


def assays(scale, folder):
    """Two tables of 500 * scale rows, with gaps."""
    for name, values in zip(("target", "background"), planted(500 * scale, COLUMNS, 4, gaps=0.05), strict=False):
        pd.DataFrame(values.round(4)).add_prefix("assay").to_csv(folder / f"{name}.csv", index=False)
    files = ["--data.target", folder / "target.csv", "--data.background", folder / "background.csv"]
    return ["--config", "clvm/gaussian", *files]


def flock(scale, folder):
    """A long table of 20 * scale recordings, in which each object follows the next."""
    random = np.random.default_rng(0)
    frames = [random.normal(size=(20 * scale, OBJECTS, 2))]
    for _ in range(FRAMES - 1):
        frames.append(
            0.9 * frames[-1] + 0.1 * np.roll(frames[-1], 1, axis=1) + 0.05 * random.normal(size=frames[0].shape)
        )
    index = pd.MultiIndex.from_product(map(range, (FRAMES, 20 * scale, OBJECTS)), names=["frame", "sequence", "object"])
    pd.DataFrame(np.reshape(frames, (-1, 2)).round(4), index, ["x", "y"]).to_csv(folder / "flock.csv")
    lengths = ["--model.epochs", 3, "--model.forecast_epochs", 1, "--data.epoch_steps", 10]
    return ["--config", "nri/default", "--data.path", folder / "flock.csv", *lengths]


def _table(path):
    table = read_table(path, "", TableFormat())
    return table.numbers(table.columns)


def _write_market(frame, path):
    io.mmwrite(path, sparse.coo_array(frame.to_numpy().clip(0).T))
    path.with_name("genes.tsv").write_text("\n".join(frame.columns))


def _write_h5ad(frame, path):
    import anndata

    anndata.AnnData(sparse.csr_matrix(frame.to_numpy().clip(0))).write_h5ad(path)


def _write_idx(frame, path):
    path.write_bytes(b"\0\0\x0e\x02" + np.array(frame.shape, ">u4").tobytes() + frame.to_numpy(">f8").tobytes())


def _write_images(frame, path):
    path.mkdir()
    for number, pixels in enumerate((40 * frame.abs()).to_numpy(np.uint8).reshape(-1, 50, 50)):
        Image.fromarray(pixels).save(path / f"{number}.png")


# By file name: how to write a table as that kind of file, and how to read it.
READERS = {
    "plain.csv": (lambda frame, path: frame.to_csv(path, index=False), _table),
    "with_na.csv": (lambda frame, path: frame.mask(frame > 2).to_csv(path, index=False, na_rep="NA"), _table),
    "commas.csv": (lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","), _table),
    "plain.tsv.gz": (
        lambda frame, path: frame.to_csv(
            path, index=False, sep="\t", compression={"method": "gzip", "compresslevel": 1}
        ),
        _table,
    ),
    "a_tenth.xlsx": (lambda frame, path: frame[: len(frame) // 10].to_excel(path, index=False), _table),
    "plain.parquet": (lambda frame, path: frame.to_parquet(path), _table),
    "plain.npy": (lambda frame, path: np.save(path, frame), lambda path: read_array(path, "").sum()),
    "plain.npz": (lambda frame, path: np.savez(path, frame), lambda path: read_array(path, "")),
    "plain.mat": (lambda frame, path: io.savemat(path, {"x": frame.to_numpy()}), lambda path: read_array(path, "")),
    "plain.idx": (_write_idx, lambda path: read_array(path, "")),
    "plain.mtx": (_write_market, lambda path: read_matrix(path, "", None)),
    "plain.h5ad": (_write_h5ad, lambda path: read_matrix(path, "", None)),
    "images": (_write_images, lambda path: read_images(match_files(path, "{object}.png")[0])),
}


def numbers(scale):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(500 * scale, COLUMNS)).round(4)).add_prefix("x")
