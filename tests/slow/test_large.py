"""Tests that need gigabytes or minutes. `make test-slow` runs them."""

import json
import mmap
import os
import subprocess
import sys

import pytest
import torch
from layers import TOLERANCE, assert_near, random_layer, reference, trainable
from support import (
    MPI_ENVIRONMENT,
    ROOT,
    command,
    launcher,
    metrics,
    run_disabled_test,
    train,
    turnout,
    write_config,
)
from turnout.torch import experts

WIDE = {"hidden_size": 512, "head_dim": 64, "num_attention_heads": 8, "num_hidden_layers": 4}
WIDE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


@pytest.fixture
def settings(tmp_path):
    return {
        "model": write_config(tmp_path / "config.json", **WIDE),
        "data": ROOT / "LICENSE",
        "out": tmp_path / "run",
        "steps": 2,
        "seq_len": 512,
        "batch": 8,
        "microbatch": 1,
        "threads": 1,
    }


def planned(settings, ranks, key):
    plan = json.loads(turnout("plan", settings, "--json", f"--ranks={ranks}").stdout)
    return max(rank[key] for rank in plan["ranks"])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {}),
        (2, {"mesh.fsdp": 2}),
        (2, {"mesh.expert": 2, "microbatch": 2}),
        (2, {"mesh.expert": 2, "dispatcher": "all_gather", "remat.layers": "true"}),
        (2, {"mesh.stage": 2, "pipeline.schedule": "zero_bubble", "mtp.depth": 1}),
        (2, {"mesh.stage": 2, "pipeline.chunks": 2, "precision": "f32"}),
    ],
    ids=str,
)
def test_the_planned_peak_is_the_measured_one(settings, ranks, layout):
    settings |= layout | {"router.force": "balance", "save_every": 1}
    measured = train(settings, ranks)[-1]["peak_rss_bytes"]
    print(f"{layout}: {measured >> 20} MiB, planned {planned(settings, ranks, 'peak_bytes') >> 20}")
    assert measured > 500 << 20
    assert planned(settings, ranks, "peak_bytes") == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("dispatcher", ["all_to_all", "all_gather"])
def test_a_collapsed_router_stays_under_the_worst_case(settings, dispatcher):
    write_config(settings["model"], **WIDE | {"num_experts": 64})
    settings |= {"mesh.expert": 4, "router.force": "collapse", "dispatcher": dispatcher, "steps": 1}
    [line] = train(settings, 4)
    peak, worst = (planned(settings, 4, key) for key in ("peak_bytes", "worst_case_bytes"))
    print(
        f"{dispatcher}: {line['peak_rss_bytes'] >> 20} MiB, planned {peak >> 20} to {worst >> 20}"
    )
    assert peak < line["peak_rss_bytes"] < worst
    assert line["dropped_routes"] == 0


def test_no_rank_holds_the_whole_model_to_load_or_save(settings):
    write_config(settings["model"], **WIDE | {"num_experts": 96})
    settings |= {"mesh.expert": 4, "seq_len": 8, "save_every": 1, "steps": 1}
    train(settings, 4)
    # The metrics end before the last save and the export. A child starts with its parent's peak.
    script = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:], stdout=2); "
    script += "print(1024 * r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    resume = launcher(4) + command("train", settings | {"steps": 3})
    peak = int(
        subprocess.check_output(
            [sys.executable, "-c", script, *resume], env=os.environ | MPI_ENVIRONMENT, timeout=300
        )
    )
    whole = (settings["out"] / "checkpoints/step-00000003/model.safetensors").stat().st_size
    assert whole > 500e6
    own_share = planned(settings, 4, "peak_bytes")
    assert metrics(settings["out"])[-1]["peak_rss_bytes"] <= peak < own_share + whole / 20


def test_a_message_may_pass_two_gibibytes():
    run_disabled_test("OnMpi.AMessageMayPassTwoGibibytes", 2)


def test_tokens_are_packed_for_other_ranks_past_two_to_the_31_elements():
    run_disabled_test("Large.RowsTravelPastTwoToThe31Elements", 1)


def test_the_expert_layer_reaches_rows_past_two_to_the_31_elements():
    tokens, tail = 300_000, 40
    layer = random_layer(tail, 7168, 8, 3, 1, dtype=torch.bfloat16)
    want = reference(**layer)
    d_tail = torch.randn_like(layer["x"])
    d_want = torch.autograd.grad(want, trainable(layer), d_tail.double())

    def after_zeros(last):
        """Pages that are never written take no memory."""
        memory = mmap.mmap(-1, tokens * last[0].nbytes, flags=mmap.MAP_PRIVATE)
        whole = torch.frombuffer(memory, dtype=last.dtype).view(tokens, -1)
        whole[-tail:] = last.detach()
        return whole.requires_grad_(last.requires_grad)

    large = layer | {name: after_zeros(layer[name]) for name in ("x", "chosen", "weights")}
    assert (tokens - tail - (layer["chosen"] % 4 == 3).sum()) * 7168 > 2**31
    out = experts(**large)
    got = [out[-tail:].detach().clone()]
    edge = torch.autograd.graph.get_gradient_edge(out)
    del out
    d_x, d_weights, *d_matrices = torch.autograd.grad([edge], trainable(large), after_zeros(d_tail))
    got += [d_x[-tail:], d_weights[-tail:], *d_matrices]
    assert_near(got, [want, *d_want], TOLERANCE[torch.bfloat16])
