"""Annotated sparse matrices: Matrix Market, h5ad and AnnData."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from scipy import io, sparse

from lsm.errors import InputError, import_extra
from lsm.io.files import existing, is_path, kind, label, read_bytes, reading


class Matrix(NamedTuple):
    values: sparse.csr_array  # (rows, features)
    features: list[str] | None
    rows: pd.DataFrame  # What is known of each row.


def is_matrix(source: Any) -> bool:
    if is_path(source):
        return kind(Path(source)) in (".mtx", ".h5ad")
    return sparse.issparse(source) or hasattr(source, "obs")


def read_matrix(source: Any, option: str, layer: str | None) -> Matrix:
    if sparse.issparse(source):
        return Matrix(sparse.csr_array(source), None, pd.DataFrame(index=range(source.shape[0])))
    name = label(source, option)
    if is_path(source):
        with reading(path := existing(source), "a matrix"):
            if kind(path) == ".mtx":
                return _read_market(path)
            source = import_extra("anndata", "formats", f"Reading {path}").read_h5ad(path)
    if layer is not None and layer not in source.layers:
        raise InputError(f"{name} has no layer {layer!r}, only {list(source.layers)}. Correct --data.layer.")
    values = sparse.csr_array(source.X if layer is None else source.layers[layer])
    return Matrix(values, _distinct(list(source.var_names)), source.obs.reset_index(allow_duplicates=True))


def _read_market(path: Path) -> Matrix:
    """Names come from the files that Cell Ranger puts beside the matrix, whose lengths also orient it."""
    values = sparse.coo_array(io.mmread(path))
    prefix = path.name.split("matrix")[0] if "matrix" in path.name else ""

    def names(*stems: str) -> list[str] | None:
        files = (path.with_name(f"{prefix}{stem}.tsv{suffix}") for stem in stems for suffix in ("", ".gz"))
        if (found := next(filter(Path.exists, files), None)) is None:
            return None
        # A second column has the symbols, after a first of accession numbers.
        return [line.split("\t")[:2][-1] for line in read_bytes(found).decode("utf-8-sig").splitlines() if line]

    features, barcodes = names("features", "genes"), names("barcodes")
    if features is None or len(features) not in values.shape:
        raise InputError(
            f"{path} is {values.shape[0]:,} x {values.shape[1]:,}, and needs a features.tsv or genes.tsv beside it, "
            "with a line for each feature, to tell which side is which."
        )
    values = values.T if len(features) == values.shape[0] else values
    if barcodes is not None and len(barcodes) != values.shape[0]:
        raise InputError(f"{path} has {values.shape[0]:,} cells, but barcodes.tsv has {len(barcodes):,} lines.")
    rows = pd.DataFrame({} if barcodes is None else {"barcode": barcodes}, index=range(values.shape[0]))
    return Matrix(values.tocsr(), _distinct(features), rows)


def _distinct(names: list[str]) -> list[str]:
    """Gene symbols repeat. Later ones get -1, -2 and so on, as in Scanpy."""
    earlier = pd.Series(names).groupby(names).cumcount()
    return [f"{name}-{count}" if count else str(name) for name, count in zip(names, earlier, strict=True)]
