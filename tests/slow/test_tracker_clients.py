"""W&B's and MLflow's own clients, offline and on a local store. No host is contacted."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest
import turnout
from support import metrics, train

READ_WANDB = """
import json, sys
from google.protobuf.json_format import MessageToDict
from wandb.proto.wandb_internal_pb2 import Record
records = (Record.FromString(bytes.fromhex(line)) for line in sys.stdin)
print(json.dumps([MessageToDict(record) for record in records]))
"""
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
[run] = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
history = lambda key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
curves = {key: sorted(history(key)) for key in run.data.metrics}
print(json.dumps([run.info.run_name, run.info.status, run.data.params, run.data.tags, curves]))
"""


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    packages = ["wandb", "mlflow-skinny", "sqlalchemy", "alembic"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    subprocess.run([*pip, *packages], check=True)
    yield folder
    shutil.rmtree(folder)  # pytest would keep it for three runs.


@pytest.fixture(autouse=True)
def _local(clients, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_PROJECT", "trial")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "trial")
    monkeypatch.setenv("TURNOUT_TRACKER_TIMEOUT", "5m")
    monkeypatch.setenv("PYTHONPATH", str(clients), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def python(source, text=""):
    return json.loads(subprocess.check_output([sys.executable, "-c", source], input=text.encode()))


def wandb_records(file):
    """A .wandb file is a LevelDB log, after 7 bytes: blocks of 32 KiB, with records in pieces."""
    data, at, pieces = file.read_bytes(), 7, ""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size].hex() + "\n" * (kind in (1, 4))  # Whole, or last.
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
    return python(READ_WANDB, pieces)


def by_key(items):
    return {
        each.get("key") or each["nestedKey"][0]: json.loads(each["valueJson"]) for each in items
    }


def test_both_store_a_run_and_its_resume(settings, tmp_path):
    settings |= {"report_to": "wandb,mlflow", "optimizer.schedule": "constant"}
    settings |= {"optimizer.lr": 0.01, "val_fraction": 0.1, "eval_every": 2}
    train(settings | {"steps": 4})
    messages = []
    turnout.train(**settings, on_message=messages.append)
    assert not [message for message in messages if message.startswith("warning")]
    lines = metrics(settings["out"])
    names = ("loss", "val_loss", "aux_loss", "lr")

    def curves_of(rows):
        return {key: [[row["step"], row[key]] for row in rows if key in row] for key in names}

    name, status, params, tags, curves = python(READ_MLFLOW)
    assert (name, status, params["optimizer.lr"]) == ("run", "FINISHED", "0.01")
    assert (params["steps"], tags["resumed.steps"]) == ("4", "8")
    assert {key: curves[key] for key in names} == curves_of(lines)

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]

    def of(kind):
        return [record[kind] for record in records if kind in record]

    stored = (settings["out"] / "wandb_run_id").read_text().strip()
    assert [(run["project"], run["runId"]) for run in of("run")] == [("trial", stored)] * 2
    configs = [by_key(config["update"]) for config in of("config")]
    assert [(each["steps"], each["optimizer"]["lr"]) for each in configs if "steps" in each] == [
        (4, 0.01),
        (8, 0.01),
    ]
    assert curves_of([by_key(row["item"]) for row in of("history")]) == curves_of(lines)
    assert [end.get("exitCode", 0) for end in of("exit")] == [0, 0]
