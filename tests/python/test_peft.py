"""The plug-in's low-rank adapters against PEFT's merged ones."""

import pytest
import torch
import turnout.hf  # noqa: F401
from layers import assert_near
from models import logits_and_gradients, operator_names, randomised, some_tokens, tiny_model
from peft import PeftModel, get_peft_model
from peft_configs import BOTH, lora_config


def adapted(family, implementation, parameters=BOTH, **changes):
    return get_peft_model(tiny_model(family, implementation), lora_config(parameters, **changes))


@pytest.mark.parametrize(
    ("family", "parameters", "changes"),
    [
        ("qwen3_moe", BOTH, {}),
        ("qwen3_moe", BOTH[:1], {"use_rslora": True}),
        ("qwen3_moe", BOTH, {"rank_pattern": {"down_proj": 7}}),
        ("mixtral", BOTH[1:], {}),
        ("gpt_oss", BOTH, {}),
        ("nemotron_h", ["experts.up_proj", "experts.down_proj"], {}),
    ],
)
def test_logits_and_gradients_are_pefts(family, parameters, changes):
    ours, theirs = (adapted(family, name, parameters, **changes) for name in ("turnout", "eager"))
    assert_near(logits_and_gradients(ours), logits_and_gradients(theirs), 2e-5)
    assert "aten::baddbmm" in operator_names(lambda: theirs(some_tokens()))
    assert "aten::baddbmm" not in operator_names(lambda: ours(some_tokens()))


def test_adapters_on_other_parameters_are_left_to_peft():
    parameters = [*BOTH, "experts.down_proj_bias", "router.weight"]
    ours, theirs = (adapted("gpt_oss", name, parameters) for name in ("turnout", "eager"))
    assert_near(logits_and_gradients(ours), logits_and_gradients(theirs), 2e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_several_disabled_and_merged_adapters(family):
    def states(implementation):
        model = adapted(family, implementation)
        model.add_adapter("second", lora_config(r=2, lora_alpha=1))
        model.base_model.set_adapter(["default", "second"])
        yield from logits_and_gradients(model)
        with model.disable_adapter():
            yield model(some_tokens()).logits
        model.set_adapter("second")
        yield model(some_tokens()).logits
        model.merge_adapter()
        yield model(some_tokens()).logits
        model.unmerge_adapter()
        yield model.merge_and_unload()(some_tokens()).logits

    assert_near(list(states("turnout")), list(states("eager")), 2e-5)


def test_a_saved_adapter_loads_without_the_plugin(tmp_path):
    ours = adapted("qwen3_moe", "turnout")
    ours.save_pretrained(tmp_path)
    theirs = PeftModel.from_pretrained(tiny_model("qwen3_moe", "eager"), tmp_path)
    assert_near([ours(some_tokens()).logits], [theirs(some_tokens()).logits], 2e-5)


def test_adapters_compile_into_one_graph_and_can_be_checkpointed():
    model = randomised(adapted("qwen3_moe", "turnout"))
    want = logits_and_gradients(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(logits_and_gradients(compiled), want, 2e-5)
    model.gradient_checkpointing_enable()
    assert_near(logits_and_gradients(model), want, 0)
