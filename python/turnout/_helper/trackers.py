"""W&B's and MLflow's clients. src/run/metrics/tracker_client.h is the other side.

The clients take their server, project and credentials from their own environment variables. Any
request may be made again after it has failed.
"""

import atexit
import contextlib
import importlib
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from turnout._core import InputError

# Each step's number, its time in seconds since 1970, and its metrics.
_Steps = list[tuple[int, float, dict[str, float]]]


class Wandb:
    def __init__(self, client: Any, say: Callable[[str], None]) -> None:
        self._wandb, self._say = client, say

    def start(self, name: str, run_id: str | None) -> str:
        self._run = self._wandb.init(
            id=run_id,
            resume="allow" if run_id else None,
            name=None if run_id else os.environ.get("WANDB_NAME", name),
            settings=self._wandb.Settings(console="off"),
        )
        _fail_at_exit(self)
        # W&B's own step cannot go back, as a run does that resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")
        self._say(f"wandb: the run is at {self._run.url or self._run.settings.sync_dir}")
        return str(self._run.id)

    def configure(self, settings: dict[str, str]) -> None:
        """W&B reads a dot in a key as nesting."""
        config: dict[str, Any] = {}
        for name, text in settings.items():
            group, _, key = name.rpartition(".")
            (config.setdefault(group, {}) if group else config)[key] = _typed(text)
        self._run.config.update(config, allow_val_change=True)

    def log(self, steps: _Steps) -> None:
        for step, time, metrics in steps:
            self._run.log({"step": step, "_timestamp": time, **metrics})

    def finish(self, has_failed: bool) -> None:
        atexit.unregister(self.finish)
        self._run.finish(exit_code=int(has_failed))


class Mlflow:
    def __init__(self, client: Any, say: Callable[[str], None]) -> None:
        self._mlflow, self._say = client, say

    def start(self, name: str, run_id: str | None) -> str:
        run_id = run_id or os.environ.get("MLFLOW_RUN_ID")
        self._run = self._mlflow.active_run() or self._mlflow.start_run(
            run_id, run_name=None if run_id else name
        )
        _fail_at_exit(self)
        self._say(f"mlflow: the run's id is {self._run.info.run_id}")
        return str(self._run.info.run_id)

    def configure(self, settings: dict[str, str]) -> None:
        """A parameter can never change, so what a resume changes becomes a tag."""
        first, tags = self._run.data.params, self._run.data.tags
        self._mlflow.log_params({key: text for key, text in settings.items() if key not in first})
        for key, text in settings.items():
            if text != tags.get(f"resumed.{key}", first.get(key, text)):
                self._mlflow.set_tag(f"resumed.{key}", text)

    def log(self, steps: _Steps) -> None:
        points = [
            self._mlflow.entities.Metric(key, value, round(1000 * time), step)
            for step, time, metrics in steps
            for key, value in metrics.items()
        ]
        self._mlflow.MlflowClient().log_batch(self._run.info.run_id, points, synchronous=True)

    def finish(self, has_failed: bool) -> None:
        atexit.unregister(self.finish)
        self._mlflow.end_run("FAILED" if has_failed else "FINISHED")


def _fail_at_exit(tracker: Wandb | Mlflow) -> None:
    """If the engine is killed, a client's own, earlier hook would mark the run as a success."""
    atexit.register(tracker.finish, has_failed=True)


def _typed(text: str) -> object:
    """Numbers and flags as such, so that W&B can sort and filter by them."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, int | float) and json.dumps(value) == text:
            return value
    return text


def load(name: str, say: Callable[[str], None]) -> Wandb | Mlflow:
    """Gives this process over to that tracker."""
    # A terminal or a scheduler signals every process, but the run then still has a step to log.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # What a client prints would land in the middle of the engine's lines.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    try:
        client = importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"report_to={name} needs its Python client ({error}); "
            f"run: {sys.executable} -m pip install {name}"
        ) from error
    return (Wandb if name == "wandb" else Mlflow)(client, say)
