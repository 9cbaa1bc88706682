import contextlib
import http.server
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import yaml

from lsm.errors import InputError
from lsm.training import tracking
from tests.processes import Fit, ranks
from tests.support import ROOT, assert_same_weights, checkpoint, command, contents, fit

wandb = pytest.importorskip("wandb")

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


def media(run_dir, kind):
    folder = {"plots": "images/plots", "tables": "table/tables"}[kind]
    return {path.name.rsplit("_", 2)[0] for path in Path(run_dir).glob(f"wandb/offline-run-*/files/media/{folder}/*")}


@pytest.fixture(autouse=True)
def _nobody_is_logged_in(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    # Were a run to go online after all, it would meet a closed port on this machine.
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("HOME", "NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def test_one_run_spans_processes_and_resumes_and_is_offline_without_a_key(cases):
    running = ranks(2, *cases["nri"], *CPU, "--run_dir", "run", "--trainer.max_epochs", 2)
    output, of_second_rank = (rank.succeed() for rank in running)
    Fit("--resume", "run", "--trainer.max_epochs", -1, "--trainer.devices", 1).succeed()

    first, second = read_back("run")
    assert "wandb sync" in output
    assert "edges  epoch 2/6  train/loss" in output
    assert "W&B" not in of_second_rank
    assert first["run"][0]["run_id"] == second["run"][0]["run_id"] == checkpoint("run")["wandb_id"]
    assert first["run"][0]["config"]["update"]["model"]["width"] == 6
    logged = [row["item"] for part in (first, second) for row in part["history"] if "train/loss" in row["item"]]
    expected = pd.read_csv("run/metrics.csv", float_precision="round_trip").dropna(subset="train/loss")
    assert [(row["trainer/global_step"], row["train/loss"]) for row in logged] == list(
        zip(expected["step"], expected["train/loss"], strict=True)
    )
    assert {"stage", "train/nll", "train/kl", "train/rows_per_second"} <= logged[0].keys()
    summary = {name: value for record in second["summary"] for name, value in record.get("update", {}).items()}
    for name, value in json.loads(Path("run/metrics.json").read_text()).items():
        assert summary[f"test/{name}"] == value
    assert summary["best/loss"] == checkpoint("run", "best")["progress"]["best_score"]
    assert media("run", "plots") == {"edges", "training"}


@pytest.mark.parametrize(
    ("kind", "asked", "plots", "tables"),
    [
        ("gppvae", "false", {"errors", "covariances"}, {"views"}),
        ("gppvae_cvae", None, {"errors"}, set()),
        ("gppvae", "true", {"errors", "covariances", "predictions"}, {"views", "objects", "latents"}),
        ("clvm", "false", {"embedding", "features"}, {"ranked_features"}),
    ],
)
def test_samples_are_sent_only_on_request(kind, asked, plots, tables, cases):
    Fit(*cases[kind], *CPU, "--run_dir", "run", *(["--wandb.log_samples", asked] if asked else [])).succeed()

    assert media("run", "plots") == {*plots, "training"}
    assert media("run", "tables") == {*tables, "figures"}


def test_a_second_run_in_one_process_is_logged_in_its_own_directory(cases, monkeypatch):
    for name in ("first", "second"):
        Path(name).mkdir()
        monkeypatch.chdir(name)
        fit(*cases["clvm"], "--run_dir", "run", "--wandb.mode", "offline")
    wandb.teardown()

    assert read_back("run")[0]["history"]


def test_checkpoints_go_into_an_artifact_from_which_a_run_resumes(cases, monkeypatch):
    fit(*cases["nri"], "--run_dir", "straight")
    Fit(*cases["nri"], *CPU, "--run_dir", "run", "--trainer.max_epochs", 2, "--wandb.log_checkpoints", True).succeed()
    (logged,) = [artifact for artifact in read_back("run")[0]["artifact"] if artifact["type"] == "model"]
    assert logged["name"] == f"checkpoints-{checkpoint('run')['wandb_id']}"
    shutil.rmtree("run")

    def download(root):
        for entry in logged["manifest"]["contents"]:
            Path(root, entry["path"]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(entry["local_path"], Path(root, entry["path"]))
        return root

    api, artifact = mock.create_autospec(wandb.Api), mock.create_autospec(wandb.Artifact, instance=True)
    api.return_value.artifact.return_value, artifact.digest, artifact.download.side_effect = artifact, "0a", download
    monkeypatch.setattr(wandb, "Api", api)

    fit("--ckpt_path", "wandb://team/lsm/checkpoints:latest", "--run_dir", "rest", "--trainer.max_epochs", -1)

    api.return_value.artifact.assert_called_once_with("team/lsm/checkpoints:latest")
    for name in ("last", "best"):
        assert_same_weights("straight", "rest", name=name)
    api.side_effect = wandb.errors.CommError("not found")
    with pytest.raises(InputError, match="cannot be downloaded: not found"):
        fit("--ckpt_path", "wandb://team/lsm/absent:latest")


@pytest.mark.parametrize(("family", "kind"), [("gppvae", "gppvae"), ("clvm", "clvm_vae"), ("nri", "nri")])
def test_a_sweep_file_gives_a_run_with_its_metric_and_the_agents_id(family, kind, cases):
    sweep = yaml.safe_load((ROOT / f"cluster/sweeps/{family}.yaml").read_text())
    drawn = {name: span.get("max") or span["values"][-1] for name, span in sweep["parameters"].items()}
    words = sweep["command"][sweep["command"].index("lsm.fit") + 1 : -1]
    flags = [f"--{name}={value}" for name, value in drawn.items()]

    Fit(*words, *cases[kind][2:], *CPU, *flags, "--run_dir", "run", WANDB_SWEEP_ID="s", WANDB_RUN_ID="trial").succeed()

    (records,) = read_back("run")
    assert records["run"][0]["run_id"] == checkpoint("run")["wandb_id"] == "trial"
    assert any(sweep["metric"]["name"] in record.get("update", {}) for record in records["summary"])


@contextlib.contextmanager
def service(behaviour):
    """Serve on loopback. `behaviour` maps the requests so far to a status, or to None for silence."""
    requests, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.rfile.read(int(self.headers.get("content-length", 0))).decode(errors="replace"))
            if (status := behaviour(requests)) is None:
                closing.wait()
                return
            run = {"id": "0", "name": "run", "project": {"name": "lsm", "entity": {"name": "team"}}}
            answer = json.dumps({"data": {"upsertBucket": {"bucket": run}}}).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"WANDB_API_KEY": KEY, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        finally:
            closing.set()
            server.shutdown()


def impatient():
    tracking.CONNECT_SECONDS = 5


@pytest.mark.parametrize(
    ("status", "message"), [(None, "W&B cannot be reached"), (401, "W&B refused this run")], ids=["silent", "rejecting"]
)
def test_a_server_that_fails_at_the_start_leaves_an_offline_run_without_the_key(status, message, cases):
    with service(lambda _: status) as account:
        output = Fit(*cases["clvm"], *CPU, "--run_dir", "run", before=impatient, **account).succeed()

    assert message in output
    assert status or output.index("Report:") < output.index(message)
    assert read_back("run")[-1]["history"]
    assert KEY not in output
    assert not [path for path, content in contents("run").items() if KEY.encode() in content]


def test_a_server_that_goes_silent_midway_holds_up_neither_training_nor_the_exit(cases):
    def until_the_run_is_open(requests):
        answered = "".join(requests[:-1])
        return None if "UpsertBucket" in answered and "ServerFeaturesQuery" in answered else 200

    with service(until_the_run_is_open) as account:
        arguments = [*cases["nri"], *CPU, "--run_dir", "run", "--wandb.upload_seconds", 2]
        output, _ = command("lsm.fit", *arguments, **account)

    assert "W&B: http://127.0.0.1" in output
    assert "To upload the rest: wandb sync" in output
    assert checkpoint("run")["progress"]["finished"]
    assert not [path for path, content in contents("run").items() if KEY.encode() in content]
