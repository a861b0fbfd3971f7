"""turnout.train against the program."""

import multiprocessing
import os
import signal
import threading

import pytest
import support
import turnout


def test_it_computes_what_the_program_does(settings, tmp_path):
    support.train(settings | {"optimizer.lr": 0.01, "shuffle": "false", "out": tmp_path / "theirs"})
    run_file = tmp_path / "run.toml"
    run_file.write_text("epochs = 3\n[optimizer]\nlr = 0.5\n")
    reports, messages = [], []
    result = turnout.train(
        run_file,
        **settings | {"data": [settings["data"]]},
        optimizer={"lr": 0.01},
        shuffle=False,
        seed=None,
        on_step=reports.append,
        on_message=messages.append,
    )
    assert result == turnout.TrainResult(finished=True, step=8, model=settings["out"] / "model")
    assert support.results(settings["out"]) == support.results(tmp_path / "theirs")
    lines = support.metrics(settings["out"])
    for name in ("step", "loss", "aux_loss", "grad_norm", "lr", "val_loss"):
        assert [getattr(report, name) for report in reports] == [line.get(name) for line in lines]
    assert [report.metrics for report in reports] == lines
    assert messages


def interrupt_from_another_thread():
    sender = threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT))
    sender.start()
    sender.join()


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("disturb", "raised"),
    [(interrupt_from_another_thread, KeyboardInterrupt), (fail, ZeroDivisionError)],
)
def test_an_exception_saves_the_run_and_the_same_call_resumes_it(settings, disturb, raised):
    unbroken = settings | {"out": settings["out"].with_name("unbroken")}
    turnout.train(**unbroken)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        turnout.train(**settings, on_step=lambda report: report.step == 3 and disturb())
    signal.signal(signal.SIGINT, usual)
    assert len(support.metrics(settings["out"])) == 3
    assert (settings["out"] / "model" / "config.json").exists()
    steps = []
    turnout.train(**settings, on_step=lambda report: steps.append(report.step))
    assert steps == [4, 5, 6, 7, 8]
    assert support.results(settings["out"]) == support.results(unbroken["out"])


def test_should_stop_and_from(settings, capsys):
    result = turnout.train(**settings, should_stop=lambda: 1)
    assert (result.finished, result.step) == (False, 1)
    assert "step 1/8  loss" in capsys.readouterr().out
    second = settings | {"model": None, "out": settings["out"].with_name(os.fsdecode(b"caf\xe9"))}
    assert turnout.train(**second, from_=settings["out"]).model == second["out"] / "model"


def test_a_callback_may_change_folder_and_fork(settings, monkeypatch):
    home = settings["out"].parent
    (home / "elsewhere").mkdir()
    monkeypatch.chdir(home)
    child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)

    def disturb(_report):
        os.chdir(home / "elsewhere")
        child.start()

    turnout.train(**settings | {"out": "run"}, on_step=disturb, should_stop=lambda: True)
    assert turnout.train(**settings).finished
    assert child.is_alive()
    child.kill()
    assert not list((home / "elsewhere").iterdir())


@pytest.mark.parametrize(
    ("change", "raised", "words"),
    [
        ({"step": 3}, turnout.InputError, "did you mean 'steps'"),
        ({"steps": 2.5}, turnout.InputError, "steps is '2.5'"),
        ({"steps": True}, turnout.InputError, "steps is 'true'"),
        ({"steps": [1, 2]}, turnout.InputError, "steps is given more than one"),
        ({"optimizer": {"lr": 1}, "optimizer.lr": 2}, turnout.InputError, "more than one"),
        ({"data": []}, turnout.InputError, "data is an empty list"),
        ({"data": b"caf\xe9.txt"}, turnout.InputError, r"caf.\.txt"),
        ({"out": "a\0b"}, turnout.InputError, "out has a null"),
        ({"model": object()}, TypeError, "model must be text"),
        ({"peft_config": object()}, turnout.InputError, "lora.rank"),
        ({"on_step": 3}, TypeError, "on_step must be a function"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, change, raised, words):
    with pytest.raises(raised, match=words):
        turnout.train(**settings | change)
    assert not settings["out"].exists()
