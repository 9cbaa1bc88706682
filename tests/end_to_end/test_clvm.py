import base64
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_score

import lsm
from lsm import cli
from lsm.errors import InputError
from tests.support import fit, history, planted, train


def contrast(target, background, preset="clvm/gaussian", **options):
    return train(preset, target=target, background=background, label_columns=["kind"], **options)


def clusters_match(points, labels):
    return adjusted_rand_score(labels, KMeans(labels.nunique(), n_init=10, random_state=0).fit_predict(points))


def test_mice_genotypes_separate_with_gaps_left_in(real_data):
    table = pd.read_csv(real_data / "mice_protein/Data_Cortex_Nuclear.csv")
    table[table["class"].isin(["c-SC-s", "t-SC-s"])].to_csv("target.csv", index=False)
    table[table["class"] == "c-CS-s"].to_csv("background.csv", index=False)
    files = ["--data.target", "target.csv", "--data.background", "background.csv", "--data.id_column", "MouseID"]

    fit(
        "--config",
        "clvm/gaussian",
        *files,
        "--data.label_columns",
        "[Genotype,Treatment,Behavior,class]",
        "--model.shared_dim",
        2,
        "--run_dir",
        "run",
    )

    embedding = pd.read_csv("run/results/target_embedding.csv")
    assert silhouette_score(embedding[["t1", "t2"]], embedding["Genotype"]) >= 0.40
    assert embedding["MouseID"].tolist() == pd.read_csv("target.csv")["MouseID"].tolist()


@pytest.mark.parametrize("kind", ["clvm", "clvm_complete"])
def test_the_logged_likelihood_never_falls_and_ends_at_the_dense_gaussians(kind, cases):
    fit(*cases[kind], "--run_dir", "run", "--data.test_fraction", 0, "--model.epochs", 60)
    fitted = lsm.load("run")
    data = fitted.read()
    parameters, values = fitted.task.complete.unpack(), data.content
    total = 0.0
    for row, is_target in zip(values.values.double().numpy(), data.is_target, strict=True):
        seen = np.isfinite(row)
        loadings = parameters.loadings[seen, : 4 if is_target else 2].numpy()
        covariance = loadings @ loadings.T + np.diag(parameters.log_noise[seen].exp())
        total += stats.multivariate_normal(parameters.means[seen, int(not is_target)], covariance).logpdf(row[seen])

    course = history("run")["train/nll"]

    assert course.diff().max() < 1e-12
    assert course.iloc[-1] == pytest.approx(-total / values.values.isfinite().sum().item(), abs=1e-6)


def test_planted_features_rank_first_and_treatments_cluster_in_t_alone():
    target, background = planted(rows=300, features=50, carriers=5, groups=3, gaps=0.1)

    fitted = contrast(target, background)

    assert fitted.task.shared_dim == 2
    assert fitted.loadings()["feature"].tolist() == list(background)
    assert set(fitted.ranked_features()["feature"][:5]) == set(background.columns[:5])
    assert clusters_match(fitted.embed()[["t1", "t2"]], target["kind"]) > 0.95
    assert clusters_match(fitted.embed_shared()[["z1", "z2"]], target["kind"]) < 0.05
    assert fitted.metrics["contrast_p_value"] < 0.01


def test_data_comes_back_in_its_own_units():
    (target, background), (whole, _) = planted(rows=300, gaps=0.1), planted(rows=300)
    scale, offset = np.logspace(-3, 3, 12), np.linspace(0, 1e6, 12)
    features = list(background)
    for frame in (target, background):
        frame[features] = frame[features] * scale + offset

    fitted = contrast(target, background, target_dim=1)

    imputed, gaps = fitted.impute()[features], target[features].isna()
    pd.testing.assert_frame_equal(imputed.mask(gaps), target[features], check_exact=True)
    assert ((imputed - offset) / scale - whole[features]).where(gaps).stack().std() < 0.9
    target_only = (fitted.denoise()[features] - offset) / scale
    gap_between_kinds = target_only.groupby(target["kind"]).mean().diff().iloc[-1]
    np.testing.assert_allclose(gap_between_kinds[:4], -6 * np.cos(np.pi * np.arange(4) / 2 + 0.6), atol=0.9)
    assert target_only.iloc[:, 4:].std().max() < 0.5


def test_duplicate_and_constant_columns_and_few_rows_give_finite_repeatable_results():
    target, background = (frame.assign(copy=frame["gene0"], flat=7.0) for frame in planted(rows=30, features=80))

    first, second = (contrast(target, background, target_dim=1).embed() for _ in range(2))

    pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert clusters_match(first[["t1"]], target["kind"]) == 1


def test_columns_are_matched_by_name_and_a_missing_one_is_named():
    target, background = planted()

    pd.testing.assert_frame_equal(
        contrast(target, background.iloc[:, ::-1]).embed(), contrast(target, background).embed()
    )
    with pytest.raises(InputError, match="has no column 'gene3'"):
        contrast(target, background.drop(columns="gene3"))


def test_one_table_with_a_set_column_is_the_two_files():
    target, background = planted()
    table = pd.concat([background.assign(kind="control"), target], ignore_index=True)

    together = train("clvm/gaussian", target=table, set_column="kind", background_values=["control"])

    pd.testing.assert_frame_equal(together.embed(), contrast(target, background).embed())


def test_one_population_split_in_two_has_no_contrast():
    target, background = planted(rows=200, strength=0)

    fitted = contrast(target, background, run_dir="run", wandb={"mode": "disabled"})

    assert fitted.metrics["contrast_p_value"] > 0.05
    assert "no clear contrast" in Path("run/report.html").read_text("utf-8")


def test_new_rows_are_embedded_as_they_were_in_the_run(cases):
    fit(*cases["clvm"], "--run_dir", "run")
    pd.read_csv(cases["clvm"][3]).drop(columns="kind").iloc[[5], ::-1].to_csv("new.csv", index=False)

    cli.predict(["run", "--data.target", "new.csv", "--output", "out", "--device", "cpu"])

    expected = pd.read_csv("run/results/target_embedding.csv")[["t1", "t2"]][5:6]
    np.testing.assert_allclose(pd.read_csv("out/target_embedding.csv"), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda target, background: (target.assign(note="x"), background), "column 'note' holds 'x'.*label_columns"),
        (lambda target, background: (target, background.assign(gene2=np.nan)), "column 'gene2' has no values"),
        (lambda target, background: (target.assign(a="x", b="y"), background), "All these hold text: a, b"),
        (lambda target, background: (target, background[:0]), "--data.background has no rows"),
        (lambda target, background: (target.assign(row=range(len(target))), background), "'row' only counts the rows"),
    ],
)
def test_a_faulty_table_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        contrast(*change(*planted()))


def test_users_text_stays_text_in_the_report():
    names = {"gene0": "<script>alert(1)</script>", "gene1": "$\\oops$", "gene2": "遺伝子"}
    target, background = (frame.rename(columns=names) for frame in planted())

    contrast(target, background, run_dir="run", wandb={"mode": "disabled"})

    page = Path("run/report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "遺伝子" in page
    pictures = [base64.b64decode(text).decode() for text in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    assert any("遺伝子</text>" in picture for picture in pictures)
    assert not any("<script>" in picture for picture in pictures)
