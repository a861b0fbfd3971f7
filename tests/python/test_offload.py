"""Experts on the CPU, with PyTorch's lazy device standing in for a GPU.

It holds real values, and refuses to mix its tensors with the CPU's.
"""

import contextlib
import copy

import pytest
import torch
import torch._lazy.ts_backend
from layers import assert_near
from models import some_tokens, tiny_model
from peft import get_peft_model
from peft_configs import lora_config
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from turnout.hf import load_offloaded
from turnout.torch import grouped_mm


@pytest.fixture(scope="module", autouse=True)
def _lazy_device():
    torch._lazy.ts_backend.init()


def assert_placed(model, device):
    for name, parameter in model.named_parameters():
        assert parameter.device.type == ("cpu" if ".experts." in name else device), name


def test_moves_leave_the_experts_and_their_adapters_and_casts_do_not(tmp_path):
    tiny_model("qwen3_moe", "eager").save_pretrained(tmp_path)
    model = copy.deepcopy(get_peft_model(load_offloaded(tmp_path, "cpu"), lora_config()))
    assert_placed(model.to("meta", torch.float64), "meta")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    ordinary = get_peft_model(tiny_model("qwen3_moe", "turnout"), lora_config()).to("meta")
    assert all(parameter.is_meta for parameter in ordinary.parameters())


def test_trainer_takes_the_same_steps_as_on_one_device(tmp_path, monkeypatch):
    tiny_model("qwen3_moe", "eager").save_pretrained(tmp_path / "base")

    def fine_tune(model):
        torch.manual_seed(0)
        model = get_peft_model(model, lora_config())
        arguments = TrainingArguments(
            tmp_path / "run", max_steps=2, learning_rate=0.5, optim="sgd", save_strategy="no"
        )
        data = [{"input_ids": row, "labels": row} for row in some_tokens(4)]
        Trainer(model, arguments, train_dataset=data).train()
        return model

    want = fine_tune(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    # The lazy device has no autocast for the rotary embedding to switch off.
    code = "transformers.models.qwen3_moe.modeling_qwen3_moe"
    monkeypatch.setattr(
        f"{code}.maybe_autocast", lambda **_: contextlib.nullcontext(), raising=False
    )
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "lazy")
    got = fine_tune(load_offloaded(tmp_path / "base", "cpu"))
    assert_placed(got, "lazy")
    assert_near([p.cpu() for p in got.parameters()], list(want.parameters()), 2e-5)


def test_a_checkpointed_block_is_recomputed_before_its_gradient_leaves_the_device():
    module, calls = tiny_model("qwen3_moe", "turnout").model.layers[0].mlp.experts, []

    def block(x):
        calls.append("forward")
        out = module(x, torch.tensor([[0]]), torch.ones(1, 1))
        out.grad_fn.register_hook(lambda *_: calls.append("leaves"))
        return out

    x = torch.ones(1, 32, device="lazy", requires_grad=True)
    checkpoint(lambda: block(x), use_reentrant=False, preserve_rng_state=False).sum().backward()
    assert calls == ["forward", "forward", "leaves"]


def test_experts_on_another_device_are_refused_with_the_remedy():
    module = tiny_model("qwen3_moe", "turnout").model.layers[0].mlp.experts.to("lazy")
    with pytest.raises(ValueError, match=r"gate_up_proj is on lazy.*load_offloaded"):
        module(torch.ones(1, 32), torch.tensor([[0]]), torch.ones(1, 1))
    with pytest.raises(ValueError, match="b is on lazy"):
        grouped_mm(torch.ones(1, 48), module.gate_up_proj, torch.tensor([0, 0, 0, 1]))


def test_what_cannot_be_offloaded_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no experts"):
        load_offloaded(tmp_path)
    with pytest.raises(ValueError, match="leave out device_map"):
        load_offloaded(tmp_path, device_map="auto")
