import http.server
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

from lsm.training import tracking
from lsm.training.tracking import WandbOptions, WandbTracker
from tests.support import checkpoint, command, contents, fit

pytest.importorskip("wandb")

CPU = ["--trainer.accelerator", "cpu"]
KEY = "0123456789" * 4


def read_back(run_dir):
    """Return the records of each of a run's offline folders, by type."""
    parts = []
    for path in sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb")):
        inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        records = {}
        for line in subprocess.run(inspect, capture_output=True, text=True, check=True).stdout.splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record[record["type"]])
        parts.append(records)
    return parts


def pictures(run_dir):
    return {path.name.split("_")[0] for path in Path(run_dir).glob("wandb/offline-run-*/files/media/images/plots/*")}


def test_one_run_spans_processes_and_resumes_and_is_offline_without_a_key(cases, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    # Were it to go online after all, it would meet a closed port on this machine.
    nobody = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none"), "WANDB_BASE_URL": "http://127.0.0.1:9"}

    output, errors = command(
        "lsm.fit", *cases["nri"], *CPU, "--run_dir", "run", "--trainer.devices", 2, "--trainer.max_epochs", 2, **nobody
    )
    command("lsm.fit", "--resume", "run", "--trainer.max_epochs", -1, "--trainer.devices", 1, **nobody)

    first, second = read_back("run")
    assert "wandb sync" in output
    assert "edges  epoch 2/6  train/loss" in errors
    assert first["run"][0]["run_id"] == second["run"][0]["run_id"] == checkpoint("run")["wandb_id"]
    assert first["run"][0]["config"]["update"]["model"]["width"] == 6
    logged = [row["item"] for part in (first, second) for row in part["history"] if "train/loss" in row["item"]]
    expected = pd.read_csv("run/metrics.csv", float_precision="round_trip").dropna(subset="train/loss")
    assert [(row["trainer/global_step"], row["train/loss"]) for row in logged] == list(
        zip(expected["step"], expected["train/loss"], strict=True)
    )
    summary = {name: value for record in second["summary"] for name, value in record.get("update", {}).items()}
    assert summary["test/forecast_mse"] == json.loads(Path("run/metrics.json").read_text())["forecast_mse"]
    assert pictures("run") == {"edges", "training"}


@pytest.mark.parametrize(
    ("kind", "asked", "expected"),
    [
        ("gppvae", "false", {"errors", "covariances", "training"}),
        ("gppvae_cvae", None, {"errors", "training"}),
        ("gppvae", "true", {"errors", "covariances", "training", "predictions"}),
        ("clvm", "false", {"embedding", "features", "training"}),
    ],
)
def test_samples_are_sent_only_on_request(kind, asked, expected, cases):
    fit(*cases[kind], "--run_dir", "run", "--wandb.mode", "offline", *(["--wandb.log_samples", asked] if asked else []))

    assert pictures("run") == expected


def test_with_a_key_it_tries_the_server_and_a_silent_one_does_not_hold_up_training(cases, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(1)
        address = f"http://127.0.0.1:{server.getsockname()[1]}"

        output, _ = command(
            "lsm.fit", *cases["clvm"], *CPU, "--run_dir", "run", WANDB_API_KEY=KEY, WANDB_BASE_URL=address
        )

        server.accept()[0].close()
    assert output.index("Report:") < output.index("W&B cannot be reached")
    assert read_back("run")[-1]["history"]
    assert not [path for path, content in contents("run").items() if KEY.encode() in content]


def test_a_server_that_rejects_the_key_leaves_an_offline_run(cases, monkeypatch):
    class Unauthorised(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

        do_POST = do_GET

    monkeypatch.delenv("WANDB_MODE")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unauthorised) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = {"WANDB_API_KEY": KEY, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}

        output, _ = command("lsm.fit", *cases["clvm"], *CPU, "--run_dir", "run", **account)

        server.shutdown()
    assert "W&B refused this run" in output
    assert read_back("run")[-1]["history"]


def test_a_client_that_fails_midway_is_reported_and_ignored(monkeypatch, caplog):
    class Failing:
        def define_metric(self, *_, **__):
            pass

        def log(self, row):
            raise ConnectionError("gone")

    monkeypatch.setattr(WandbTracker, "_open", lambda *_: Failing())
    tracker = WandbTracker(WandbOptions())
    tracker.start("id", Path(), {})

    with caplog.at_level("WARNING", tracking.__name__):
        for step in range(3):
            tracker.log_metrics({"loss": 1.0}, step)
        tracker.close(0)

    assert "W&B failed (gone)" in caplog.text
