"""Planted structure, and the public tables, for the contrastive models."""

import numpy as np
import pandas as pd

from benchmarks.harness import real


def planted(rows, features, shared=10, own=2, carriers=None, gaps=0.0, strength=1.0, seed=0):
    """Return a target, a background, and the target's true t. Only the first `carriers` features load on t."""
    random = np.random.default_rng(seed)
    shared_loadings, own_loadings = (
        random.normal(size=(shared, features)),
        strength * random.normal(size=(own, features)),
    )
    own_loadings[:, carriers or features :] = 0
    truth = random.normal(size=(rows, own))
    sets = [random.normal(size=(rows, shared)) @ shared_loadings for _ in range(2)]
    sets[0] += truth @ own_loadings
    for values in sets:
        values += random.standard_normal(values.shape, dtype=np.float32)
        if gaps:
            values[random.random(values.shape) < gaps] = np.nan
    return *sets, truth


def subgroups_with_outliers(seed, rows=400, features=30):
    """Four subgroups, with one row in twenty of each set replaced by gross noise. An outlier's label is -1."""
    random = np.random.default_rng(seed)
    target, background, _ = planted(rows, features, shared=4, strength=0, seed=seed)
    labels = random.integers(4, size=rows)
    target += np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])[labels] @ random.normal(size=(2, features))
    for values in (background, target):
        wild = random.permutation(rows)[: rows // 20]
        values[wild] = random.uniform(-50, 50, (len(wild), features))
    labels[wild] = -1
    return target, background, labels


def mice(missing=0.0, seed=0):
    table = pd.read_csv(real("mice_protein", "Data_Cortex_Nuclear.csv"))
    proteins = table.filter(like="_N").columns
    table[proteins] = table[proteins].mask(np.random.default_rng(seed).random(table[proteins].shape) < missing)
    return {
        "data.target": table,
        "data.set_column": "class",
        "data.target_values": ["c-SC-s", "t-SC-s"],
        "data.background_values": ["c-CS-s"],
        "data.id_column": "MouseID",
        "data.label_columns": ["Genotype", "Treatment", "Behavior"],
    }


def exercises():
    files = {"data.target": real("dsads", "exercise.csv"), "data.background": real("dsads", "lying.csv")}
    return files | {"data.label_columns": ["activity"]}


def blood_cells():
    return {
        "data.target": real("kang_pbmc", "matrix.mtx.gz"),
        "data.annotations": real("kang_pbmc", "cells.csv"),
        "data.set_column": "condition",
        "data.background_values": ["CTRL"],
        "data.label_columns": ["cell_type"],
    }
