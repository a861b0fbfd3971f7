"""mesh.context on every kind of mixer. tests/train/ranks_test.cpp has it with other layouts."""

import json
import random

import pytest
from families import EXACT, assert_same_updates, make_model, train_both
from safetensors.torch import load_file
from support import our_lines, settings_in, train, turnout
from turnout._helper.prepared_file import UNTRAINED, Kind, PreparedWriter

FIGURES = ("loss", "aux_loss", "z_loss", "grad_norm", "val_loss", "reward_margin")


def write_chats(path, lengths, kind=Kind.CHATS):
    draw = random.Random(0)
    with path.open("wb") as file:
        writer = PreparedWriter(file)
        for length in lengths:
            ids = draw.choices(range(300), k=length)
            writer.add([ids[0] | UNTRAINED, *ids[1:]])
        writer.finish(kind, {})
    return path


def assert_as_one_rank(settings, ranks, layout, folder):
    want = train(settings | {"out": folder / "one"})
    got = train(settings | layout | {"out": folder / "split"}, ranks)
    for ours, theirs in zip(got, want, strict=True):
        assert ours["expert_load"] == theirs["expert_load"]
        assert [ours.get(key) for key in FIGURES] == pytest.approx(
            [theirs.get(key) for key in FIGURES], rel=2e-5, abs=1e-6
        )
    models = (folder / "split/model", folder / "one/model", settings["model"])
    assert_same_updates(*(load_file(each / "model.safetensors") for each in models))


def test_a_split_sequence_trains_as_in_transformers(tmp_path):
    model = make_model("qwen3_next", tmp_path / "start")
    settings = {"model": tmp_path / "start", "out": tmp_path / "run", "mesh.context": 2}
    train_both(model, settings, tmp_path, ranks=2)


# Three ranks share four heads unevenly, and cut a group that has one KV head.
@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("qwen3_5_moe_text", 3, ""),
        ("nemotron_h", 4, "remat.layers=true mesh.expert=2"),
        ("granitemoehybrid", 3, "device=emulator"),
        ("lfm2_moe", 4, "mesh.fsdp=2"),
        ("gpt_oss", 3, "device=emulator"),
        ("gemma4_text", 2, "mesh.expert=2"),
        ("deepseek_v3", 3, ""),
    ],
)
def test_packed_chats_train_as_on_one_rank(tmp_path, family, ranks, layout):
    make_model(family, tmp_path / "start")
    # Some chats span every slice, and cuts fall both within chats and between them.
    lengths = [25, 7, 9, 3, 8, 13, 13, 24, 5, 6, 4, 12, 25, 3]
    settings = EXACT | {
        "model": tmp_path / "start",
        "data": write_chats(tmp_path / "a.tokens", lengths),
        "val_data": write_chats(tmp_path / "b.tokens", [25, 3]),
        "seq_len": 24,
        "steps": 4,
        "optimizer.clip": 0.1,  # Larger updates make DeltaNet's rounding grow from step to step.
        "threads": 1,
        "router.aux_weight": 0.1,
        "router.z_weight": 0.01,
        "router.balance_loss": "sequence" if ranks == 3 else "all_choices",
    }
    layout = settings_in(layout) | {"mesh.context": ranks}
    assert_as_one_rank(settings, ranks, layout, tmp_path)


def test_slices_may_be_shorter_than_a_halo_or_only_padding(tmp_path):
    make_model("qwen3_next", tmp_path / "start")
    settings = EXACT | {
        "model": tmp_path / "start",
        "data": write_chats(tmp_path / "a.tokens", [3, 6, 6, 4]),
        "seq_len": 5,
        "threads": 1,
        "optimizer.clip": 0.1,
        "router.aux_weight": 0.1,
        "router.capacity_factor": 1,
    }
    assert_as_one_rank(settings, 4, {"mesh.context": 4, "mesh.expert": 2}, tmp_path)


def test_a_pair_may_lie_across_ranks(tmp_path):
    make_model("qwen3_moe", tmp_path / "start")
    settings = EXACT | {
        "model": tmp_path / "start",
        "data": write_chats(tmp_path / "a.tokens", [9, 12, 4, 5, 6, 3, 2, 2, 11, 10], Kind.PAIRS),
        "threads": 1,
    }
    assert_as_one_rank(settings, 3, {"mesh.context": 3}, tmp_path)


def test_a_sequence_that_fits_no_rank_is_split_or_that_is_proposed(settings):
    settings |= {"seq_len": 1 << 20, "batch": 1, "threads": 1}

    def plan(**more):
        return json.loads(turnout("plan", settings | more, "--json").stdout)

    whole = plan(**{"remat.layers": "true"})["ranks"][0]["peak_bytes"]
    settings["memory_limit"] = int(0.7 * whole)
    assert "mesh.context=2" in plan()["warnings"][-1]
    split = plan(ranks=2)
    assert split["mesh"]["context"] == 2
    assert split["ranks"][0]["peak_bytes"] <= settings["memory_limit"]


def test_more_ranks_than_heads_are_refused(settings):
    settings |= {"mesh.context": 8, "ranks": 8}
    [line] = our_lines(turnout("plan", settings, status=2).stderr)
    assert "mesh.context" in line
    assert "4 query heads" in line
