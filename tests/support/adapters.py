"""Random adapters that PEFT saves, and what they do to a model's weights."""

import peft
from families import load_model, make_model

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def peft_adapter(folder, family="qwen3_moe", changes=None, **options):
    """Saves `base` and `adapter` in the folder, and returns the adapted model."""
    make_model(family, folder / "base", **changes or {})
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | options)
    model = peft.get_peft_model(load_model(folder / "base"), config)
    for name, tensor in model.named_parameters():
        if "trainable_tokens_delta" in name:
            tensor.data.normal_(0, 0.2)
    model.save_pretrained(folder / "adapter")
    return model


def weight_changes(adapted):
    """By name, what PEFT's merge adds to each weight that it changes."""
    before = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): tensor.clone()
        for name, tensor in adapted.state_dict().items()
    }
    after = adapted.merge_and_unload().state_dict()
    return {
        name: after[name] - before[name] for name in after if not after[name].equal(before[name])
    }
