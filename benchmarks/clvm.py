"""The contrastive models on public and planted data. Each run folder has its experiment's plots."""

import functools

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, f1_score, silhouette_score

import lsm
from benchmarks import clvm_data, harness
from benchmarks.clvm_data import planted


def in_process(preset, target, background, **options):
    return lsm.train(preset, target=target, background=background, enable_progress_bar=False, **options)


def clusters(embedding, count):
    return KMeans(count, n_init=10, random_state=0).fit_predict(embedding.filter(regex=r"^t\d"))


def mice(preset, seed, run_dir, missing=0.0, **options):
    figures = harness.fit(preset, run_dir, seed, **clvm_data.mice(missing, seed), **options, **{"data.seed": seed})
    embedding = pd.read_csv(run_dir / "results/target_embedding.csv")
    agreement = np.mean(clusters(embedding, 2) == (embedding["Genotype"] == "Control"))
    silhouette = silhouette_score(embedding[["t1", "t2"]], embedding["Genotype"])
    return {
        "silhouette": silhouette,
        "accuracy": max(agreement, 1 - agreement),
        **harness.pick(figures, "shared_factors"),
    }


def outliers(seed, run_dir):
    target, background, labels = clvm_data.subgroups_with_outliers(seed)
    embeddings = {name: in_process(f"clvm/{name}", target, background).embed() for name in ("robust", "gaussian")}
    return {
        f"rand_{name}": adjusted_rand_score(labels[labels >= 0], clusters(found, 4)[labels >= 0])
        for name, found in embeddings.items()
    }


def factor_count(seed, run_dir):
    """Ten problems, with from one to five target-only factors."""
    right = []
    for index in range(10):
        shared, own = 2 + index % 4, 1 + index % 5
        target, background, _ = planted(500, 40, shared, own, seed=10 * seed + index)
        figures = in_process("clvm/ard", target, background, shared_dim=10).metrics
        right.append((figures["shared_factors"], figures["target_factors"]) == (shared, own))
    return {"right_of_10": sum(right)}


def feature_selection(seed, run_dir):
    target, background, _ = planted(300, 100, shared=5, carriers=10, seed=seed)
    scores = {}
    for sparsity in ("horseshoe", "group_lasso"):
        table = in_process("clvm/sparse", target, background, sparsity=sparsity).ranked_features()
        scores[f"f1_{sparsity}"] = f1_score(table["feature"].astype(int) < 10, table["selected"])
    return scores


def sensors(seed, run_dir):
    figures = harness.fit(
        "clvm/sparse", run_dir, seed, **clvm_data.exercises(), **{"data.seed": seed, "model.most_features": 15}
    )
    embedding, features = (
        pd.read_csv(run_dir / f"results/{name}.csv") for name in ("target_embedding", "ranked_features")
    )
    rand = adjusted_rand_score(embedding["activity"], clusters(embedding, 2))
    return {"rand": rand, "sensors": features["selected"].sum(), **harness.pick(figures)}


def p_values(seed, run_dir):
    """The mice's rows, halved at random, and a faint planted factor."""
    table = clvm_data.mice()["data.target"].filter(like="_N")
    options, found = {"shared_dim": 1, "epochs": 1}, {"false_of_100": 0, "found_of_100": 0}
    for index in range(100 * seed, 100 * seed + 100):
        shuffled = table.sample(frac=1, random_state=index, ignore_index=True)
        problems = (
            (shuffled[:540], shuffled[540:].reset_index(drop=True)),
            planted(200, 30, 3, 1, strength=0.4, seed=index)[:2],
        )
        for name, sets in zip(found, problems, strict=True):
            found[name] += in_process("clvm/gaussian", *sets, **options).metrics["contrast_p_value"] < 0.05
    return found


def size(rows, features, gaps, seed, run_dir):
    target, background, _ = planted(rows // 2, features, gaps=gaps, seed=seed)
    options = {"data.target": target, "data.background": background, "model.shared_dim": 10}
    return harness.pick(harness.fit("clvm/gaussian", run_dir, seed, **options), "converged")


def grass(seed, run_dir, **options):
    return harness.pick(harness.fit("clvm/digits_on_grass", run_dir, seed, **options), "denoising_r2")


def counts(seed, run_dir):
    options = {"model.target_dim": 10, "model.shared_dim": 10, "data.test_fraction": 0.2, "data.seed": seed}
    figures = harness.fit("clvm/counts", run_dir, seed, **clvm_data.blood_cells(), **options)
    return harness.pick(figures, "reconstruction_log_likelihood", "log_likelihood_independent")


CASES = {
    "mice_two_shared": functools.partial(mice, "clvm/gaussian", **{"model.shared_dim": 2}),
    "mice": functools.partial(mice, "clvm/gaussian"),
    "mice_half_missing": functools.partial(mice, "clvm/gaussian", missing=0.5),
    "mice_robust": functools.partial(mice, "clvm/robust"),
    "outliers": outliers,
    "factor_count": factor_count,
    "feature_selection": feature_selection,
    "sensors": sensors,
    "p_values": p_values,
    "wide": functools.partial(size, 120, 50_000, 0.2),
    "tall_tenth": functools.partial(size, 100_000, 100, 0),
    "tall": functools.partial(size, 1_000_000, 100, 0),
    "grass_short": functools.partial(grass, **{"model.epochs": 20}),
    "grass": grass,
    "grass_long": functools.partial(grass, **{"model.epochs": 120}),
    "counts": counts,
}

if __name__ == "__main__":
    harness.tabulate(harness.arguments(__doc__, CASES), lambda case, seed, run_dir: CASES[case](seed, run_dir))
