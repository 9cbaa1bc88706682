from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lsm
from benchmarks import nri_data
from lsm import cli
from lsm.errors import InputError
from tests.support import assert_same_weights, fit, springs, train

TINY = {"epochs": 2, "epoch_steps": 4, "width": 6}


@pytest.fixture(scope="module")
def one_way(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_way")
    arrays = nri_data.particles([nri_data.spring], [0.5, 0.5], symmetric=False, objects=3, sequences=300)
    np.savez(folder / "tracks.npz", **arrays, object_names=["ann", "=bo", "千夏"])
    options = ["--model.epochs", 6, "--model.forecast_epochs", 1, "--model.width", 24]
    fit("--config", "nri/default", "--data.path", folder / "tracks.npz", *options, "--run_dir", folder / "run")
    return folder / "run", arrays


def test_a_one_way_edge_lands_at_sender_then_receiver(one_way):
    run, arrays = one_way
    probability = np.load(run / "results/edges.npz")["probability"]
    table = pd.read_csv(run / "results/edges.csv")

    assert probability.shape == (300, 3, 3, 2)
    assert (probability.argmax(-1) == arrays["edges"]).mean() > 0.99
    assert (probability[:, range(3), range(3)] == [1, 0]).all()
    np.testing.assert_allclose(
        table.query("sender == 'ann' and receiver == '千夏'")["p1"], probability[:, 0, 2, 1], atol=1e-6
    )
    assert set(table["sender"]) == {"ann", "'=bo", "千夏"}


def test_new_data_with_more_objects_is_forecast_with_intervals(one_way):
    new = nri_data.particles([nri_data.spring], [0.5, 0.5], symmetric=False, objects=4, sequences=20, seed=1)
    np.savez("new.npz", states=new["states"][:, :40])
    truth = new["states"][:, 40:]

    cli.predict([str(one_way[0]), "--data.path", "new.npz", "--horizon", "9", "--output", "out", "--device", "cpu"])

    forecast = np.load("out/forecast.npz")
    assert forecast["mean"].shape == (20, 9, 4, 4)
    assert np.square(forecast["mean"] - truth).mean() < 0.02 * np.square(new["states"][:, 39:40] - truth).mean()
    assert ((forecast["lower"] < truth) & (truth < forecast["upper"])).mean() > 0.6
    assert (np.load("out/edges.npz")["probability"].argmax(-1) == new["edges"]).mean() > 0.95


def test_stability_tells_a_fixed_graph_from_one_that_changes_halfway(one_way):
    fitted, states = lsm.load(one_way[0]), one_way[1]["states"]
    spliced = np.concatenate([states[:40, :24], states[40:80, 24:48]], axis=1)

    assert fitted.metrics["edge_stability"] > 0.9
    assert abs(fitted.evaluate(path={"states": spliced})["edge_stability"]) < 0.2


def test_intervals_hold_on_held_out_sequences(one_way):
    assert 0.8 < lsm.load(one_way[0]).metrics["forecast_coverage_90"] < 0.97


def test_an_object_is_carried_over_a_short_gap_and_one_long_gone_is_not_invented(one_way):
    fitted, states = lsm.load(one_way[0]), one_way[1]["states"][:4].copy()
    clean = fitted.forecast({"states": states}, horizon=3)["mean"]
    states[0, -1, 1] = states[1, -10:, 2] = np.nan

    forecast = fitted.forecast({"states": states}, horizon=3)["mean"]

    np.testing.assert_allclose(forecast[0], clean[0], atol=0.02)
    assert np.isnan(forecast[1]).all((0, 2)).tolist() == [False, False, True]
    np.testing.assert_allclose(forecast[2:], clean[2:], atol=1e-6)


def test_reinferring_changes_only_the_frames_after_the_first_stretch(one_way):
    fitted, past = (
        lsm.load(one_way[0]),
        {"states": one_way[1]["states"][:9, :3] + np.random.default_rng(0).normal(0, 0.05, (9, 3, 3, 4))},
    )

    plain, again = (fitted.forecast(past, horizon=8, reinfer_every=every)["mean"] for every in (None, 4))

    np.testing.assert_array_equal(again[:, :4], plain[:, :4])
    assert not np.array_equal(again[:, 4:], plain[:, 4:])


@pytest.mark.parametrize("kind", ["nri", "nri_paper"])
def test_frames_after_a_forecasts_start_reach_neither_edges_nor_forecast(kind, cases, monkeypatch):
    fit(*cases[kind], "--run_dir", "run")
    fitted, states = lsm.load("run"), springs(seed=5)["states"]
    noisy = np.concatenate([states[:, :8], np.random.default_rng(0).normal(size=states[:, 8:].shape)], axis=1)
    forecast, calls = fitted.task.forecast, []

    def spy(past, horizon, edges):
        calls[-1].append((edges, forecast(past, horizon, edges)))
        return calls[-1][-1][1]

    monkeypatch.setattr(fitted.task, "forecast", spy)
    errors = []
    for values in (states, noisy.astype(np.float32)):
        calls.append([])
        errors.append(fitted.evaluate(path={"states": values})["forecast_mse"])

    assert calls[0]
    torch.testing.assert_close(calls[0], calls[1], rtol=0, atol=0)
    assert errors[0] != errors[1]


@pytest.mark.parametrize("kind", ["nri", "nri_paper"])
def test_true_edges_leave_the_weights_unchanged(kind, cases):
    np.savez("bare.npz", states=springs()["states"])

    fit(*cases[kind], "--run_dir", "with")
    fit(*cases[kind], "--run_dir", "without", "--data.path", "bare.npz")

    assert_same_weights("with", "without", name="best")
    assert "edge_accuracy" in lsm.load("with").metrics.keys() - lsm.load("without").metrics.keys()


def test_800_objects_train_on_their_candidate_edges_alone():
    options = nri_data.ring(sequences=5)

    fitted = train("nri/default", **options, **TINY)

    table = fitted.edges()
    assert len(table) == 5 * 3200
    assert set((table["sender"].astype(int) - table["receiver"].astype(int)) % 800) == {1, 2, 798, 799}


def test_a_shared_graph_is_one_for_all_sequences_and_directed():
    random, states = np.random.default_rng(0), np.zeros((30, 40, 3, 1))
    for frame in range(1, 40):
        states[:, frame] = 0.3 * states[:, frame - 1] + random.normal(size=(30, 3, 1))
        states[:, frame, 2] += 0.8 * states[:, frame - 1, 0]

    fitted = train("nri/default", path={"states": states}, shared_graph=True, epochs=4, forecast_epochs=0, width=12)

    probability = fitted.edge_probability()
    assert (probability == probability[0]).all()
    assert np.argwhere(probability[0, ..., 1] > 0.5).tolist() == [[0, 2]]
    with pytest.raises(InputError, match="ties the model"):
        fitted.edges({"states": states[:, :, :2]})


def test_real_pedestrians_give_a_graph_over_time(real_data):
    table = nri_data.pedestrians("biwi_hotel")
    table.to_csv("people.csv", index=False)

    fit("--config", "nri/default", "--data.path", "people.csv", "--trainer.max_steps", 3, "--run_dir", "run")

    edges = pd.read_csv("run/results/edges.csv")
    present = table.groupby("id")["frame"].agg(["min", "max"]).loc[edges["sender"]].to_numpy()
    assert edges["start"].nunique() > 20
    assert ((present[:, 0] <= edges["end"]) & (present[:, 1] >= edges["start"])).all()
    assert {path.stem for path in Path("run/plots").iterdir()} == {"edges", "graph", "forecast", "training"}


def test_real_football_names_the_column_that_only_the_ball_has(real_data):
    options = {**nri_data.football("LIV_[2]-1_CHE.csv"), **TINY}

    assert train("nri/default", **options).edge_probability().shape[1:] == (21, 21, 2)
    with pytest.raises(InputError, match=r"--data\.feature_columns"):
        train("nri/default", **options | {"data.feature_columns": None})


def test_the_baseline_without_edges_is_kept_at_its_best(cases):
    fit(*cases["nri"], "--model.epochs", 12, "--model.learning_rate", 0.3, "--run_dir", "run")
    logged = pd.read_csv("run/metrics.csv")[["val/path_loss_forecaster", "val/path_loss_edgeless"]].dropna()
    fitted = lsm.load("run")
    task, data = fitted.task, fitted.read()

    for name in ("forecaster", "edgeless"):
        getattr(task, name).load_state_dict(task.best[name].state_dict())
    for batch in task.batches(data.loader("val")):
        task.score(batch, data, "val")

    figures = task.collect_figures()
    assert (logged.iloc[-1] > logged.min()).any()
    assert [figures[name.removeprefix("val/")] for name in logged] == pytest.approx(logged.min().tolist(), rel=1e-4)


def test_a_forecast_without_intervals_has_the_same_mean(cases):
    fit(*cases["nri"], "--run_dir", "run")

    cli.predict(["run", "--horizon", "3", "--intervals", "false", "--output", "out", "--device", "cpu"])

    with np.load("out/forecast.npz") as quick:
        assert "lower" not in quick
        np.testing.assert_array_equal(quick["mean"], lsm.load("run").forecast(horizon=3)["mean"])


def test_edges_that_can_be_switched_off_at_no_cost_are_not_said_to_help(cases):
    fit(*cases["nri"], "--run_dir", "run")
    fitted = lsm.load("run")
    for network in (fitted.task.judge, fitted.task.best["forecaster"]):
        network.message.output.weight.zero_()

    figures = fitted.evaluate()
    figures["forecast_mse_no_edges"] = 2 * figures["forecast_mse"]

    assert figures["forecast_mse_edges_off"] == pytest.approx(figures["forecast_mse"])
    assert any("edges add little" in finding.text for finding in fitted.verdict(figures))
