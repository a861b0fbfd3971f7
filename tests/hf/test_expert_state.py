"""A published model's routers and experts keep their meaning through loading and saving."""

import json

import pytest
import torch
from families import load_model, make_model
from safetensors.torch import load_file
from support import loss_of, refusal, results, train, turnout, write_shard

FIELDS = [
    *((family, {"num_experts_per_tok": 3}) for family in ("qwen3_moe", "mixtral", "granitemoe")),
    *((family, {"norm_topk_prob": True}) for family in ("qwen3_moe", "qwen2_moe", "olmoe")),
    ("deepseek_v3", {"norm_topk_prob": False}),
    ("deepseek_v3", {"num_experts_per_tok": 3}),
    ("deepseek_v3", {"n_group": 2}),
    ("deepseek_v3", {"topk_group": 1}),
    ("deepseek_v3", {"routed_scaling_factor": 1.0}),
]


def change_config(folder, changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("family", "field"), FIELDS, ids=str)
def test_each_router_field_alone_acts_as_in_transformers(tmp_path, family, field):
    make_model(family, tmp_path)
    ids = torch.randint(300, (1, 60))
    before = load_model(tmp_path)(ids, labels=ids).loss.item()
    change_config(tmp_path, field)
    after = load_model(tmp_path)(ids, labels=ids).loss.item()
    assert after != pytest.approx(before, rel=2e-5)
    assert loss_of(tmp_path, write_shard(tmp_path / "a.bin", ids[0])) == pytest.approx(
        after, rel=2e-6
    )


@pytest.mark.parametrize("field", [{"scoring_func": "softmax"}, {"topk_method": "greedy"}], ids=str)
def test_a_router_field_that_is_not_implemented_is_refused(tmp_path, field):
    make_model("deepseek_v3", tmp_path)
    change_config(tmp_path, field)
    data = write_shard(tmp_path / "a.bin", range(60))
    assert f"{next(iter(field))} is" in refusal("eval", {"data": data}, tmp_path)


def test_in_bf16_one_route_in_forty_thousand_moves_a_large_bias_and_nothing_decays_it(tmp_path):
    router = {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    model = make_model("deepseek_v3", **router)
    model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(7)
    model.save_pretrained(tmp_path / "start")
    [line] = train(
        {
            "model": tmp_path / "start",
            "data": write_shard(tmp_path / "a.bin", torch.randint(300, (1433 * 57 + 1,))),
            "out": tmp_path / "run",
            "batch": 1433,
            "microbatch": 1433,
            "seq_len": 57,
            "precision": "bf16",
            "save_dtype": "bf16",
            "router.force": "balance",
            "router.bias_rate": 0.001,
            "optimizer.lr": 0.1,
            "optimizer.weight_decay": 0.5,
        }
    )
    assert line["expert_load"] == [[40_841, 40_840]]
    exported = load_file(tmp_path / "run" / "model" / "model.safetensors")
    bias = exported["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert torch.equal(bias, 7 + torch.tensor([-0.001, 0.001]))


def test_tied_scores_choose_alike_with_recomputation_and_any_threads(settings, tmp_path):
    model = make_model("qwen3_moe")
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    model.save_pretrained(tmp_path / "start")
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (999,)))
    settings |= {"model": tmp_path / "start", "data": data, "steps": 1, "seq_len": 50}
    tensors = set()
    for threads, recomputes in [(1, "false"), (1, "true"), (2, "true"), (3, "false")]:
        changes = {"threads": threads, "remat.layers": recomputes}
        out = tmp_path / f"{threads}{recomputes}"
        [line] = train(settings | changes | {"out": out})
        assert line["expert_load"] == [[200, 200, 0, 0]] * 2
        tensors.add(tuple(results(out)[1]))
    assert len(tensors) == 1


def test_each_expert_keeps_its_number_from_layout_to_layout(settings, tmp_path):
    model = make_model("qwen3_moe", num_experts=8)
    for layer in model.model.layers:
        for tensor in layer.mlp.experts.parameters():
            tensor.data[:] = torch.arange(8.0).view(8, 1, 1)
    model.save_pretrained(tmp_path / "start")
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (999,)))
    settings |= {"model": tmp_path / "start", "data": data, "seq_len": 8, "microbatch": 1}
    settings |= {"optimizer.lr": 0, "save_dtype": "f32"}
    layouts = [(4, {"mesh.expert": 4}), (1, {}), (4, {"mesh.expert": 2, "mesh.stage": 2})]
    for steps, (ranks, layout) in enumerate(layouts, 1):
        said = turnout("train", settings | layout | {"steps": steps}, ranks=ranks).stdout
        assert ("resuming" in said) == (steps > 1)
        for folder in (settings["out"] / "model", max(settings["out"].glob("checkpoints/*"))):
            torch.testing.assert_close(
                load_model(folder).state_dict(), model.state_dict(), rtol=0, atol=0
            )
