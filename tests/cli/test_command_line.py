"""Arguments, run files, messages and exit statuses."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support import command, metrics, refusal, train, turnout, write_config, write_shard
from usage import setting_names


def test_flags_win_over_the_run_file(settings, tmp_path):
    run_file = tmp_path / "RUN.TOML"
    run_file.write_text(
        f'\ufeffmodel = "{settings["model"]}"\r\ndata = ["{settings["data"]}"]\r\n'
        "epochs = 5\r\nseq_len = 16\r\n[optimizer]\r\nlr = 0.25\r\nclip = 2\r\n"
    )
    words = ["--seq-len", 8, "--steps", 1, "--shuffle", "--optimizer.clip=3"]
    turnout("train", {}, run_file, *words, cwd=tmp_path)
    stored = json.loads((tmp_path / "runs" / "LICENSE" / "run.json").read_text())["settings"]
    names = ("seq_len", "steps", "optimizer.lr", "optimizer.clip")
    assert [stored[name] for name in names] == ["8", "1", "0.25", "3"]
    scored = turnout("eval", {"val_data": settings["data"]}, run_file, cwd=tmp_path)
    assert "runs/LICENSE/model" in scored.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--optimiser.lr=1"], "did you mean 'optimizer.lr'?"),
        (["--stpes"], "did you mean 'steps'?"),
        (["--seed"], "seed is ''"),
        (["--steps=9"], "more than one value"),
        (["--epochs=1"], "steps and epochs"),
        (["--microbatch=3"], "try microbatch=2, or batch=6"),
        (["--seq_len=9000"], "too little to train on"),
        (["--memory_limit=1MB"], "memory_limit is"),
        (["--val_data=nowhere.txt"], "val_data: no file is found at nowhere.txt"),
        (["absent.toml"], "absent.toml: cannot read"),
        (["stray"], "'stray' is not understood"),
    ],
)
def test_bad_arguments_leave_nothing_behind(settings, words, message):
    assert message in refusal("train", settings, *words)
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\n[optimizer]\nrl = 1", "run.toml:3: unknown setting 'optimizer.rl'"),
        ("seed = [1, 2]", "run.toml:1: seed is given more than one value"),
        ("\nseed = ", "run.toml:2: this is not valid TOML"),
    ],
)
def test_run_file_faults_name_their_line(settings, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    assert message in refusal("train", settings, tmp_path / "run.toml")


def test_unknown_verbs_and_options_get_a_suggestion():
    assert "did you mean 'train'?" in refusal("trian", {})
    assert "did you mean '--temperature'?" in refusal("generate", {"temprature": 1}, "folder")


def test_models_that_cannot_be_used_are_refused(settings, tmp_path):
    huge = write_config(tmp_path / "huge.json", hidden_size=2**17, moe_intermediate_size=2**20)
    assert "this needs" in refusal("train", settings | {"model": huge})
    assert "is not found" in refusal("train", settings | {"model": tmp_path / "absent"})
    assert "no model.safetensors" in refusal("train", settings | {"model": tmp_path})
    assert "trained weights" in refusal("eval", {"model": "tiny", "val_data": settings["data"]})
    shard = write_shard(tmp_path / "tokens.bin", [256] * 500)
    assert "vocab_size is 256" in refusal("train", settings | {"data": shard})


def test_eval_scores_the_model_that_is_named(settings, tmp_path):
    def scored(*words, **changes):
        return json.loads(turnout("eval", settings | changes, *words, "--json").stdout)

    settings |= {"seq_len": 8, "val_fraction": 0.1}
    run, other = settings["out"], tmp_path / "other"
    train(settings)
    train(settings | {"out": other, "steps": 1})
    assert scored()["model"] == str(run / "model")
    assert "did not begin from" in refusal("eval", settings | {"model": other})
    assert "typo" in refusal("eval", settings | {"model": tmp_path / "typo"})

    want = scored()["loss"]
    settings = {"data": settings["data"], "val_fraction": 0.1}
    assert scored(f"{run}/model/")["loss"] == want
    assert scored(other)["model"] == str(other / "model")
    shutil.rmtree(run / "model")
    shutil.copytree(other / "model", run / "model")
    assert scored(run)["model"] == str(run / "checkpoints" / "step-00000008")


def test_validating_on_training_data_warns(settings):
    assert "both data and" in turnout("train", settings | {"val_data": settings["data"]}).stderr


def test_a_folder_of_other_things_is_left_alone(settings):
    theirs = settings["out"] / "model" / "weights.pt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    assert "choose another out" in refusal("train", settings)
    assert sorted(settings["out"].rglob("*")) == [theirs.parent, theirs]


def test_top_1_with_renormalisation_warns(settings, tmp_path):
    model = write_config(tmp_path / "top1.json", num_experts_per_tok=1)
    assert "cannot train the router" in turnout("train", settings | {"model": model}).stderr


def test_progress_is_plain_off_a_terminal_and_rewritten_on_one(settings, tmp_path):
    plain = subprocess.check_output(command("train", settings))
    assert re.search(rb"^step 8/8  loss \d\.\d+  \d+ tokens/s  0:00 left$", plain, re.MULTILINE)
    assert not re.search(rb"[\r\x1b]", plain)
    reader, terminal = os.openpty()
    subprocess.run(
        command("train", settings | {"out": tmp_path / "b"}), stdout=terminal, check=True
    )
    shown = b""
    while b"done" not in shown:
        shown += os.read(reader, 4096)
    assert b"\r\x1b[Kstep 8/8" in shown


def test_a_closed_pipe_does_not_end_a_run(settings):
    process = subprocess.Popen(command("train", settings), stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.wait() == 0
    assert len(metrics(settings["out"])) == 8


def test_samples_follow_their_seed_past_the_context(settings):
    train(settings)
    first, again, other = (
        turnout("generate", {"prompt_ids": 1, "tokens": 100, "seed": seed}, settings["out"]).stdout
        for seed in (1, 1, 2)
    )
    assert len(first.split()) == 101
    assert first == again != other


def test_every_kernel_that_info_names_trains_alike(settings, tmp_path):
    kernels = re.search(r"can run: (.*)\)", turnout("info", {}).stdout)[1].split(", ")
    losses = []
    for kernel in kernels:
        mine = settings | {"out": tmp_path / kernel, "precision": "f32"}
        assert kernel in turnout("train", mine, env=os.environ | {"TURNOUT_KERNEL": kernel}).stdout
        losses.append(metrics(mine["out"])[-1]["loss"])
    assert losses == pytest.approx([losses[0]] * len(kernels), rel=1e-4)
    unknown = turnout("info", {}, status=2, env=os.environ | {"TURNOUT_KERNEL": "abacus"})
    assert kernels[0] in unknown.stderr


def test_default_threads_follow_the_mask_and_openmp():
    def threads(preexec_fn=None, **variables):
        clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
        shown = turnout("info", {}, env=clean | variables, preexec_fn=preexec_fn).stdout
        return int(re.search(r"threads +(\d+)", shown)[1])

    assert threads(OMP_NUM_THREADS="1") == 1
    assert threads(lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) == 1
    assert threads(OMP_PLACES="cores") == threads()


def test_every_true_or_false_setting_may_stand_alone():
    names = setting_names()
    flags = [name for name in names if "true" in refusal("plan", {name: ""}).partition("must")[2]]
    assert {"shuffle", "overlap", "router.normalize"} <= set(flags)
    for name in flags:
        settings = {"microbatch": 1, "router.shared_width": 8}
        alone = turnout("plan", settings, f"--{name}")
        assert alone.stdout == turnout("plan", settings | {name: "true"}).stdout
