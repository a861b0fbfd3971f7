"""experts_implementation="turnout" against transformers' eager code."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from layers import assert_near, assert_same, saved_bytes
from models import (
    FAMILIES,
    logits_and_gradients,
    operator_names,
    randomised,
    some_tokens,
    tiny_model,
)
from turnout.hf import _plugin

EXPERT_CLASSES = sorted(
    (f"transformers.models.{path.parent.name}.{path.stem}", name)
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.M)
)


class AnyConfig:
    """Answers to every family's names for the same few sizes."""

    hidden_size = 18
    moe_latent_size = swiglu_limits = None
    _experts_implementation = "eager"

    def __init__(self, activation):
        self.hidden_act = self.hidden_activation = self.mlp_hidden_act = activation

    def __getattr__(self, name):
        values = {"intermediate": 14, "ffn_hidden": 14, "moe_hidden": 18, "experts": 5}
        values |= {"limit": 0.8, "cap": 2, "alpha": 1.3, "eps": 1e-3}
        for part, value in values.items():
            if part in name:
                return value
        raise AttributeError(name)


def compare_experts(module_name, class_name, activation):
    cls, config = getattr(importlib.import_module(module_name), class_name), AnyConfig(activation)
    takes = inspect.signature(cls.__init__).parameters
    extra = {name: v for name, v in [("intermediate_size", 14), ("layer_idx", 0)] if name in takes}
    module = randomised(cls(config, **extra))
    x, weights = torch.randn(29, 18, requires_grad=True), torch.rand(29, 2, requires_grad=True)
    chosen, d_out = torch.rand(29, 5).topk(2).indices, torch.randn(29, 18)

    def results():
        out = module(x, chosen, weights)
        return [out, *torch.autograd.grad(out, [x, weights, *module.parameters()], d_out)]

    want = results()
    config._experts_implementation = "turnout"
    assert_near(results(), want, 5e-6)
    return operator_names(results)


def test_every_experts_class_of_transformers_gives_eagers_results():
    assert len(EXPERT_CLASSES) > 50
    for module_name, class_name in EXPERT_CLASSES:
        used = compare_experts(module_name, class_name, "silu")
        assert used & {"turnout::experts", "turnout::grouped_mm"}, class_name


@pytest.mark.parametrize("family", ["mixtral.modeling_mixtral", "nemotron_h.modeling_nemotron_h"])
@pytest.mark.parametrize(
    ("activation", "operator"),
    [(name, "experts") for name in ("swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2")]
    + [("quick_gelu", "experts")]
    + [(name, "grouped_mm") for name in ("relu", "sigmoid", "prelu")],
)
def test_any_activation_works_and_the_usual_ones_are_fused(family, activation, operator):
    [found] = [entry for entry in EXPERT_CLASSES if entry[0].endswith(family)]
    assert f"turnout::{operator}" in compare_experts(*found, activation)


def test_gpt_osss_experts_are_fused():
    [found] = [entry for entry in EXPERT_CLASSES if entry[1] == "GptOssExperts"]
    assert "turnout::experts" in compare_experts(*found, "silu")


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_models_give_eagers_logits_and_gradients(family):
    ours = tiny_model(family, "turnout")
    assert_near(logits_and_gradients(ours), logits_and_gradients(tiny_model(family, "eager")), 2e-5)
    assert any(name.startswith("turnout::") for name in operator_names(lambda: ours(some_tokens())))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_bfloat16_and_autocast_are_as_accurate_as_eager(family):
    def error(implementation, dtype, autocast):
        # With every expert chosen, rounding cannot change a route.
        model = tiny_model(family, implementation, dtype, num_experts_per_tok=4)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return torch.cat([t.flatten().float() for t in logits_and_gradients(model)])

    want = error("eager", torch.float32, False)
    for precision in [(torch.bfloat16, False), (torch.float32, True)]:
        ours, theirs = (torch.dist(error(name, *precision), want) for name in ("turnout", "eager"))
        assert 0 < ours < 1.25 * theirs


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_checkpointing_and_compiling_change_nothing(family):
    model = tiny_model(family, "turnout")
    want = logits_and_gradients(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(logits_and_gradients(compiled), want, 2e-5)
    model.gradient_checkpointing_enable()
    assert_same(logits_and_gradients(model), want)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_loaded_model_can_switch_and_generate(family):
    model = tiny_model(family, "eager").eval()
    options = {"max_new_tokens": 6, "do_sample": False, "use_cache": True}
    want = model.generate(some_tokens(), **options)
    model.set_experts_implementation("turnout")
    assert torch.equal(model.generate(some_tokens(), **options), want)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_routes_that_go_nowhere_add_nothing_and_bad_ones_are_refused(family):
    module = tiny_model(family, "turnout").model.layers[0].mlp.experts
    x, weights = torch.randn(2, 32), torch.ones(2, 2)
    got = module(x, torch.tensor([[4, 1], [-1, 4]]), weights)
    want = module(x, torch.tensor([[0, 1], [2, 3]]), torch.tensor([[0.0, 1], [0, 0]]))
    assert_near([got], [want], 1e-6)
    with pytest.raises(ValueError, match="token 1 to expert 5"):
        module(x, torch.tensor([[0, 1], [5, 3]]), weights)


def test_a_gate_of_its_own_also_saves_half_of_what_transformers_does():
    def saved(implementation):
        model = tiny_model(
            "gpt_oss", implementation, torch.bfloat16, hidden_size=64, intermediate_size=64
        )
        module = model.model.layers[0].mlp.experts
        x, weights = (torch.rand(40, n).bfloat16().requires_grad_() for n in (64, 2))
        routes = torch.rand(40, 4).topk(2).indices, weights
        return saved_bytes(lambda: module(x, *routes), module.parameters())

    assert 0 < saved("turnout") <= saved("grouped_mm") / 2


def test_gpt_oss_takes_its_own_keywords():
    module = tiny_model("gpt_oss", "turnout").model.layers[0].mlp.experts
    x, chosen, weights = torch.randn(1, 32), torch.tensor([[0, 2]]), torch.rand(1, 2)
    got = module(x, router_indices=chosen, routing_weights=weights)
    assert torch.equal(got, module(x, chosen, weights))


def test_what_later_versions_of_transformers_add_is_followed_or_refused(monkeypatch):
    module = tiny_model("qwen3_moe", "eager").model.layers[0].mlp.experts
    x, weights, chosen = torch.randn(2, 32), torch.rand(2, 2), torch.tensor([[3, 1], [4, 2]])

    def norm(rows, expert_ids):
        return rows.tanh() + expert_ids.unsqueeze(1)

    def one_route(token, choice):
        ids = chosen[token, choice].view(1, 1)
        return weights[token, choice] * norm(module(x[token, None], ids, torch.ones(1, 1)), ids[0])

    want = torch.cat([one_route(0, 0) + one_route(0, 1), one_route(1, 1)])
    module.config._experts_implementation = "turnout"
    module.has_post_expert_norm, module._apply_post_expert_norm = True, norm
    assert_near([module(x, chosen, weights)], [want], 1e-6)

    monkeypatch.setitem(_plugin._UNKNOWN_TRAITS, "has_novelty", False)
    module.has_novelty = True
    with pytest.raises(NotImplementedError, match="Qwen3MoeExperts's has_novelty"):
        module(x, chosen, weights)
