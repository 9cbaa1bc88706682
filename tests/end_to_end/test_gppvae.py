from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lsm
from lsm import cli
from lsm.errors import InputError
from lsm.gppvae.data import ViewData
from tests.support import blobs, fit, train

DATA = blobs(objects=32, views=12)
KNOWN = {name: values[:360] for name, values in DATA.items()}
TINY = {"epochs": 2, "latent_dim": 4, "object_rank": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blobs")
    np.savez(folder / "blobs.npz", **KNOWN)
    options = ["--data.view_period", 360, "--model.epochs", 40, "--model.object_rank", 6, "--model.latent_dim", 12]
    fit("--config", "gppvae/default", "--data.path", folder / "blobs.npz", *options, "--run_dir", folder / "run")
    (folder / "blobs.npz").unlink()
    return folder / "run"


def test_it_beats_the_baselines_and_writes_a_row_for_everything(run):
    figures = lsm.load(run).metrics
    latents, objects, views = (pd.read_csv(run / f"results/{name}.csv") for name in ("latents", "objects", "views"))

    assert figures["mse"] < 0.2 * figures["mse_additive"] < 0.2 * figures["mse_object_mean"]
    assert 0.8 < figures["coverage_90_foreground"] < 0.97
    assert latents["object"].tolist() == KNOWN["object"].tolist()
    assert latents["view"].tolist() == KNOWN["view"].tolist()
    assert set(latents["split"]) == {"train", "val", "test"}
    assert (len(objects), len(views)) == (30, 12)


def test_baselines_are_the_plain_means_of_the_training_rows(run):
    table = pd.read_csv(run / "results/latents.csv")
    training, samples = table[table["split"] == "train"], KNOWN["samples"]
    errors = [
        samples[training.index[training["object"] == row.object]].mean(0)
        + samples[training.index[training["view"] == row.view]].mean(0)
        - samples[training.index].mean(0)
        - samples[row.Index]
        for row in table[table["split"] == "test"].itertuples()
    ]

    assert lsm.load(run).metrics["mse_additive"] == pytest.approx(np.square(errors).mean(), rel=1e-4)


def test_a_query_needs_no_training_data_and_may_ask_for_new_angles(run):
    Path("q.csv").write_text("object,view\nthing3,15\nthing0,375\nthing0,15\n")
    truth = blobs(objects=32, views=24)["samples"][[3 * 24 + 1, 1, 1]]

    cli.predict([str(run), "--data.query", "q.csv", "--sweep", "thing3", "--output", "out", "--device", "cpu"])

    answer = np.load("out/predictions.npz")
    assert answer["mean"].shape == answer["std"].shape == (3, 12, 12)
    assert np.square(answer["mean"] - truth).mean() < 0.1 * truth.var()
    np.testing.assert_allclose(answer["mean"][1], answer["mean"][2], atol=1e-6)
    np.testing.assert_allclose(
        np.asarray(Image.open("out/predictions/0_thing3_15.png")) / 255, answer["mean"][0], atol=0.003
    )
    assert Image.open("out/sweep.png").size == (36 * 12, 12)
    assert Image.open("out/sweep.gif").n_frames > 30


def test_a_new_object_is_predicted_from_a_few_samples(run):
    fitted, given, wanted = lsm.load(run), [360, 364, 368, 372, 376, 380], [362, 366, 374, 378]
    context = {name: values[given] for name, values in DATA.items()}
    query = pd.DataFrame({name: DATA[name][wanted] for name in ("object", "view")})

    answer = fitted.predict_views(query, context)

    assert np.square(answer["mean"] - DATA["samples"][wanted]).mean() < 0.1 * DATA["samples"].var()
    assert fitted.encode(context)["object"].tolist() == context["object"].tolist()
    with pytest.raises(InputError, match=r"row 1 has the unknown object 'thing30'.*--data\.context"):
        fitted.predict_views(query)
    with pytest.raises(InputError, match="same units"):
        fitted.predict_views(query, context | {"samples": 255 * context["samples"]})


def test_the_picture_grid_labels_its_rows(run):
    axes = lsm.load(run).plots(path=KNOWN)["predictions"].axes[0]

    assert [label.get_text() for label in axes.get_yticklabels()] == ["truth", "predicted", "uncertainty"]


def test_a_folder_a_manifest_and_a_mapped_array_give_what_the_npz_does():
    arrays = blobs(3, 4)
    arrays["samples"] = (255 * arrays["samples"]).astype(np.uint8)
    table = pd.DataFrame({"object": arrays["object"], "view": arrays["view"].astype(int)})
    paths = [f"images/{name}__{view}.png" for name, view in table.to_numpy()]
    Path("images").mkdir()
    for path, image in zip(paths, arrays["samples"], strict=True):
        Image.fromarray(image).save(path)
    table.assign(path=paths).to_csv("manifest.csv", index=False)
    np.save("samples.npy", arrays["samples"])

    forms = [
        {"path": arrays},
        {"path": "images", "pattern": "{object}__{view}.png"},
        {"path": "manifest.csv"},
        {"path": table, "samples": "samples.npy"},
    ]

    assert len({ViewData(**form).load().fingerprint for form in forms}) == 1


@pytest.mark.parametrize("observed_objects", [False, True])
@pytest.mark.parametrize("observed_views", [False, True])
def test_a_table_with_gaps_fits_with_each_kind_of_features(observed_objects, observed_views):
    random = np.random.default_rng(0)
    potency, dose = random.uniform(0, 2, 40), np.linspace(0, 1, 6)
    line, level = np.divmod(np.arange(240), 6)
    effect = (potency[line] - 1) * (dose[level] - 0.5)
    clean = np.stack([1000 + 50 * effect, -effect, effect + dose[level], potency[line]], axis=1)
    table = pd.DataFrame(np.where(random.random(clean.shape) < 0.1, np.nan, clean), columns=list("abcd"))
    table = table.assign(object=[f"{number:03}" for number in line], view=[f"dose {number}" for number in level])
    options = {}
    if observed_objects:
        options["object_features"] = pd.DataFrame({"object": table["object"].unique(), "potency": potency})
    if observed_views:
        options["view_features"] = pd.DataFrame({"view": table["view"].unique(), "dose": dose})

    fitted = train("gppvae/default", path=table, epochs=50, **options)

    assert fitted.metrics["mse"] < 0.3 * fitted.metrics["mse_additive"]
    assert fitted.predict_views(table[["object", "view"]][:1])["mean"][0, 0] == pytest.approx(clean[0, 0], abs=8)
    with pytest.raises(InputError, match="unknown view 'dose 9'"):
        fitted.predict_views(pd.DataFrame({"object": ["007"], "view": ["dose 9"]}))


@pytest.mark.parametrize(
    "options",
    [
        {"hold_out": "views"},
        {"hold_out": "objects"},
        {"view_kernel": "matern", "object_kernel": "rbf"},
        {"view_kernel": "linear", "channels": []},
        {"learn_view_features": True, "view_kernel": "rbf"},
        {"precision": "bf16-mixed"},
    ],
)
def test_other_settings_give_finite_held_out_figures(options):
    colour = blobs(size=13)
    colour["samples"] = colour["samples"][:, :9, :, None] * np.float32([1, 0.5, 0.2])

    figures = train("gppvae/default", path=colour, **TINY, **options).metrics

    assert figures["mse"] < 2 * figures["mse_overall_mean"]
    assert figures["crps"] > 0


def test_every_sample_may_have_a_view_of_its_own_in_two_columns():
    random = np.random.default_rng(0)
    view, which = random.uniform(0, 3, (600, 2)), np.arange(600) % 5
    samples = np.stack([np.sin(view[:, 0] + which), np.cos(view[:, 1]) * (which - 2)], axis=1)

    figures = train("gppvae/default", path={"samples": samples, "object": which, "view": view}, epochs=25).metrics

    assert figures["mse"] < 0.1 * figures["mse_object_mean"]


def test_patience_stops_a_run_that_no_longer_gains():
    noise = blobs() | {"samples": np.random.default_rng(0).normal(size=(96, 5))}

    train("gppvae/default", path=noise, epochs=200, vae_epochs=1, patience=3, run_dir="run", wandb={"mode": "disabled"})

    assert pd.read_csv("run/metrics.csv")["epoch"].max() < 50
