"""Saving a model in the published low-bit formats, beside a plain copy with the same values."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from support import change_json
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8_BLOCK = [4, 32]
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CONFIGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    },
}


def spread(scales, block, like):
    each = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return each[..., : like.shape[-2], : like.shape[-1]]


def random_scales(weight, block, size):
    blocks = [-(-length // each) for length, each in zip(weight.shape[-2:], block, strict=True)]
    return size * (1 + torch.rand(*weight.shape[:-2], *blocks))


def mxfp4(name, weight, _):
    experts, columns, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def fp8(name, weight, scale_type):
    scales = random_scales(weight, FP8_BLOCK, 0.01).to(scale_type or torch.float32)
    each = spread(scales, FP8_BLOCK, weight)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def int4(name, weight, scale_type):
    scales = random_scales(weight, [1, 32], 0.04).to(scale_type or torch.bfloat16)
    each = spread(scales, [1, 32], weight)
    levels = (weight / each).round().clamp(-8, 7)
    padded = torch.nn.functional.pad(levels + 8, (0, -weight.shape[-1] % 8)).long()
    words = (padded.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    return {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": shape}, levels * each


def is_usually_quantized(kind, name):
    if kind == "mxfp4":
        return name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return name.removesuffix(".weight").endswith(("_proj", "_proj_with_mqa", ".w1", ".w2", ".w3"))


def quantize_folder(plain, quantized, kind, is_chosen=is_usually_quantized, scale_type=None):
    """Rounds the model in `plain` to what the format can hold, and writes it so in `quantized`."""
    shutil.copytree(plain, quantized)
    values = {name: each.clone() for name, each in load_file(plain / "model.safetensors").items()}
    stored = {}
    for name, weight in values.items():
        parts = {name: weight}
        if is_chosen(kind, name):
            encode = {"mxfp4": mxfp4, "fp8": fp8, "int4": int4}[kind]
            parts, values[name] = encode(name, weight, scale_type)
        stored |= parts
    for folder, tensors in ((plain, values), (quantized, stored)):
        contiguous = {name: each.contiguous() for name, each in tensors.items()}
        save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    change_json(quantized / "config.json", quantization_config=CONFIGS[kind])
    return quantized
