import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import io, sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import clvm_data
from lsm import cli
from lsm.clvm.count_data import CountData
from lsm.clvm.estimator import ContrastiveEmbedding
from lsm.errors import InputError
from tests.end_to_end.test_clvm import clusters_match, contrast
from tests.support import counts, fit, history, planted, train


def test_the_robust_model_keeps_subgroups_and_weighs_outliers_down():
    target, background, labels = clvm_data.subgroups_with_outliers(seed=5)

    fitted = train("clvm/robust", target=target, background=background)

    weights = fitted.results(fitted.read())["target_weights.csv"]["weight"]
    assert clusters_match(fitted.embed()[labels >= 0], pd.Series(labels[labels >= 0])) > 0.9
    assert weights[labels < 0].max() < 0.1 * weights[labels >= 0].min()


def test_ard_finds_both_counts():
    target, background, _ = clvm_data.planted(400, 30, shared=3, own=2, gaps=0.1, seed=7)

    figures = train("clvm/ard", target=target, background=background, shared_dim=6, target_dim=5).metrics

    assert (figures["shared_factors"], figures["target_factors"]) == (3, 2)


@pytest.mark.parametrize("sparsity", ["horseshoe", "group_lasso"])
def test_sparse_models_select_the_planted_features(sparsity):
    target, background = planted(rows=300, features=40, carriers=5, groups=3)

    table = contrast(target, background, "clvm/sparse", sparsity=sparsity).ranked_features()

    assert set(table["feature"][table["selected"]]) == set(background.columns[:5])
    if sparsity == "horseshoe":
        clear = (table.filter(like="_low").to_numpy() * table.filter(like="_high").to_numpy() > 0).any(axis=1)
        assert clear[:5].all()
        assert clear[5:].mean() < 0.1


def test_a_cap_on_the_features_makes_t_ignore_the_others():
    target, background = planted(rows=200, features=20, carriers=8)
    fitted = contrast(target, background, "clvm/sparse", most_features=3)
    table = fitted.ranked_features()

    scrambled = target.assign(**dict.fromkeys(table["feature"][~table["selected"]], 99.0))

    assert table["selected"].sum() == 3
    pd.testing.assert_frame_equal(fitted.embed(scrambled), fitted.embed())


@pytest.mark.parametrize(
    ("robust", "ard", "sparsity"),
    list(itertools.product(["false", "true"], ["false", "true"], ["null", "horseshoe", "group_lasso"]))[1:],
)
def test_variants_combine_with_gaps_and_never_lower_their_objective(robust, ard, sparsity, cases, monkeypatch):
    monkeypatch.setattr("lsm.run.Run._publish", lambda *_: None)
    options = ["--model.robust", robust, "--model.ard", ard, "--model.sparsity", sparsity, "--data.test_fraction", 0]

    fit(*cases["clvm"], *options, "--run_dir", "run")

    loss = history("run")["train/loss"]
    assert loss.diff().max() < 1e-7
    assert loss.iloc[-1] < loss.iloc[0] - 0.01


def test_the_vae_separates_planted_groups_in_a_table_with_gaps():
    target, background = planted(rows=400, features=20, groups=3, gaps=0.05)

    fitted = contrast(target, background, "clvm/cvae", epochs=25)

    assert clusters_match(fitted.embed()[["t1", "t2"]], target["kind"]) > 0.9
    assert clusters_match(fitted.embed_shared()[["z1", "z2"]], target["kind"]) < 0.1
    assert set(fitted.ranked_features()["feature"][:4]) == set(background.columns[:4])


def test_counts_separate_groups_and_are_the_same_from_each_format():
    anndata = pytest.importorskip("anndata")
    values, cells = counts()
    genes = [f"gene{number}" for number in range(values.shape[1])]
    io.mmwrite("matrix.mtx", sparse.coo_array(values.T))
    Path("genes.tsv").write_text("\n".join(f"ENSG{name}\t{name}" for name in genes))
    Path("barcodes.tsv").write_text("\n".join(cells["barcode"]))
    cells.to_csv("cells.csv", index=False)
    anndata.AnnData(sparse.csr_matrix(values), cells.set_index("barcode"), pd.DataFrame(index=genes)).write_h5ad(
        "cells.h5ad"
    )
    columns = [
        "--data.set_column",
        "set",
        "--data.label_columns",
        "[kind]",
        "--model.shared_dim",
        1,
        "--model.epochs",
        30,
    ]

    fit(
        "--config",
        "clvm/counts",
        "--data.target",
        "matrix.mtx",
        "--data.annotations",
        "cells.csv",
        *columns,
        "--run_dir",
        "run",
    )
    cli.predict(["run", "--data.target", "cells.h5ad", "--dense", "true", "--output", "out", "--device", "cpu"])

    embedding = pd.read_csv("run/results/target_embedding.csv")
    assert clusters_match(embedding[["t1", "t2"]], embedding["kind"]) > 0.9
    pd.testing.assert_frame_equal(pd.read_csv("out/target_embedding.csv"), embedding)
    assert not list(Path("run/results").glob("target_only*"))
    np.testing.assert_allclose(pd.read_csv("out/target_only.csv")[genes].sum(axis=1), values[:200].sum(1), rtol=1e-4)


def test_values_that_are_not_counts_are_named():
    values = counts()[0].astype(float)
    values[2, 3] = 0.5

    with pytest.raises(InputError, match=r"row 3, feature 3 is 0\.5, not a count"):
        CountData(target=values[:200], background=values[200:]).load()


def test_the_transformer_works_in_a_pipeline():
    target, background = planted()
    rows = pd.concat([target.drop(columns="kind"), background]).to_numpy()
    pipeline = clone(make_pipeline(StandardScaler(), ContrastiveEmbedding(1, options={"accelerator": "cpu"})))

    embedded = pipeline.fit_transform(rows, np.arange(len(rows)) < len(target))

    assert embedded.shape == (len(rows), 1)
    assert clusters_match(embedded[: len(target)], target["kind"]) == 1


def test_a_stronger_group_lasso_selects_fewer_features():
    target, background = planted(rows=200, features=20, carriers=8)

    tables = (
        contrast(target, background, sparsity="group_lasso", sparsity_strength=strength).ranked_features()
        for strength in (1, 20)
    )

    assert next(tables)["selected"].sum() > next(tables)["selected"].sum()


def test_images_come_back_as_images_through_the_chosen_convolutions():
    target, background = np.random.default_rng(0).normal(size=(2, 40, 9, 7, 3))

    fitted = train("clvm/cvae", target=target, background=background, channels=[5], epochs=1)

    assert fitted.denoise().shape == target.shape
    assert fitted.task.encoder_net.convolutions[0][0].out_channels == 5
    assert "parts" in fitted.plots()


def test_folders_of_images_are_the_arrays_with_their_paths():
    sets = np.random.default_rng(0).integers(256, size=(2, 12, 6, 5), dtype=np.uint8)
    for name, images in zip(("target", "background"), sets, strict=True):
        Path(name, ".thumbnails").mkdir(parents=True)
        Path(name, "notes.txt").write_text("not an image")
        for number, image in enumerate(images):
            Image.fromarray(image).save(f"{name}/{number}.png")
        Image.fromarray(images[0]).save(f"{name}/.thumbnails/0.png")

    embedding = train("clvm/gaussian", target="target", background="background").embed()

    assert embedding.pop("path").tolist() == [f"{number}.png" for number in range(12)]
    pd.testing.assert_frame_equal(embedding, train("clvm/gaussian", target=sets[0], background=sets[1]).embed())
