"""PEFT's settings for adapters on the experts."""

from peft import LoraConfig

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora_config(parameters=BOTH, **changes):
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "init_lora_weights": False}
    return LoraConfig(target_parameters=parameters, **options | changes)
