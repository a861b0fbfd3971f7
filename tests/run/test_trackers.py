"""`report_to`, with a stand-in for W&B's client. The real clients are in tests/slow."""

import json
import os
import shutil
import signal

import pytest
import support
import turnout
from support import metrics, refusal, train

# It notes each call in a file. TROUBLE names a method, and whether it hangs, dies, fails, or fails
# only the first time.
STAND_IN = """
import json, os, pathlib, time, types
def note(method, value):
    where, _, how = os.environ.get("TROUBLE", "").partition(" ")
    if method == where:
        if how == "hangs": time.sleep(1000)
        if how == "dies": os._exit(1)
        if how == "fails once": del os.environ["TROUBLE"]
        raise OSError("the server is down")
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        print(json.dumps([method, value]), file=calls)
Settings = dict
def init(id, resume, name, settings):
    print("wandb: some chatter")
    note("init", {"id": id, "resume": resume, "name": name})
    return types.SimpleNamespace(
        id=id or f"run{os.getpid()}",
        url="its page",
        define_metric=lambda *_, **__: None,
        config=types.SimpleNamespace(update=lambda config, **_: note("config", config)),
        log=lambda row: note("log", row),
        finish=lambda exit_code: note("finish", exit_code),
    )
"""


@pytest.fixture
def calls(tmp_path, monkeypatch, settings):
    """Gives the arguments of each call so far of a method of the stand-in."""
    folder = tmp_path / "clients"
    folder.mkdir()
    (folder / "wandb.py").write_text(STAND_IN)
    (folder / "mlflow.py").write_text("import absent_dependency")
    (folder / "calls").touch()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    settings["report_to"] = "wandb"

    def of(wanted):
        lines = (folder / "calls").read_text().splitlines()
        return [value for method, value in map(json.loads, lines) if method == wanted]

    return of


def losses(rows):
    return [(row["step"], row["loss"]) for row in rows]


def test_a_resume_from_python_continues_the_programs_run(settings, calls):
    settings |= {"optimizer.schedule": "constant", "optimizer.lr": 0.01, "val_fraction": 0.1}
    done = support.turnout("train", settings | {"steps": 3})
    assert "wandb: the run is at its page" in done.stdout
    assert "chatter" not in done.stdout + done.stderr
    turnout.train(**settings)

    stored = (settings["out"] / "wandb_run_id").read_text().strip()
    assert calls("init") == [
        {"id": None, "resume": None, "name": "run"},
        {"id": stored, "resume": "allow", "name": None},
    ]
    assert [config["steps"] for config in calls("config")] == [3, 8]
    assert calls("config")[0]["optimizer"]["lr"] == 0.01
    assert calls("finish") == [0, 0]
    for row, line in zip(calls("log"), metrics(settings["out"]), strict=True):
        del row["_timestamp"]
        numbers = {name: value for name, value in line.items() if not isinstance(value, list)}
        assert row == numbers | {name: max(line[name]) for name in ("worst_load", "dead_experts")}

    for name in ("checkpoints", "model"):
        shutil.rmtree(settings["out"] / name)
    train(settings)
    assert calls("init")[2]["id"] is None


def test_what_cannot_work_is_refused_before_the_data_is_read(settings, calls):
    settings["data"] = "absent.txt"
    assert "wandb, mlflow" in refusal("train", settings | {"report_to": "wandb,comet"})
    assert "pip install mlflow" in refusal("train", settings | {"report_to": "mlflow"})
    assert not settings["out"].exists()
    assert calls("init") == []


def test_nothing_is_sent_unless_asked_for(settings, calls):
    train(settings | {"report_to": "none", "steps": 1})
    assert calls("init") == []


@pytest.mark.parametrize("trouble", ["init hangs", "init fails", "log hangs", "log dies"])
def test_a_tracker_in_trouble_costs_only_a_warning(settings, calls, monkeypatch, trouble):
    monkeypatch.setenv("TROUBLE", trouble)
    monkeypatch.setenv("TURNOUT_TRACKER_TIMEOUT", "0.2")
    done = support.turnout("train", settings)
    assert "warning: wandb may lack some of this run's metrics" in done.stderr
    assert len(metrics(settings["out"])) == 8
    assert "done: the model is in" in done.stdout


def test_an_outage_loses_no_step(settings, calls, monkeypatch):
    monkeypatch.setenv("TROUBLE", "init fails once")
    messages = []
    turnout.train(
        **settings | {"steps": 10**6},
        on_message=messages.append,
        should_stop=lambda: any("server is down" in message for message in messages),
    )
    assert losses(calls("log")) == losses(metrics(settings["out"]))
    assert sum("wandb" in message and "warning" in message for message in messages) == 1


def test_an_exception_marks_the_run_as_failed(settings, calls):
    support.turnout("train", settings | {"optimizer.lr": 1e20}, status=1)
    assert calls("finish") == [1]


def test_a_signal_to_every_process_loses_no_step(settings, calls):
    with support.start(settings | {"steps": 10**6}, 2, start_new_session=True) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 75
    assert losses(calls("log")) == losses(metrics(settings["out"]))


def test_only_one_rank_reports(settings, calls):
    assert losses(train(settings | {"steps": 2, "microbatch": 2}, ranks=2)) == losses(calls("log"))
    assert len(calls("init")) == 1
