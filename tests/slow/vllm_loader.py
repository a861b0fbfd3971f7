"""Loads an adapter into vLLM's own model class and LoRA manager, on the CPU, with no forward pass.

It runs in vLLM's environment, on folders with `base` and `vllm` in them. Each gets `vllm.pt`: the
change to every adapted module's weights, as the buffers of vLLM's kernels hold it, or else the
error. Only what would choose or call a kernel, or start a process, is replaced.
"""

import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from safetensors.torch import load_file
from vllm.platforms.cpu import CpuPlatform


class NoKernels(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        pass


vllm.platforms._current_platform = NoKernels()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.lora import model_manager  # noqa: E402
from vllm.lora.layers import fused_moe  # noqa: E402
from vllm.lora.request import LoRARequest  # noqa: E402
from vllm.lora.worker_manager import WorkerLoRAManager  # noqa: E402
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402


def without_expert_kernels(model):
    for module in model.modules():
        if isinstance(module, fused_moe.MoERunner):
            kernel = mock.Mock(impl=mock.Mock(spec=fused_moe.FusedMoEKernelModularImpl))
            experts = module.routed_experts
            vars(experts)["quant_method"] = mock.Mock(is_monolithic=False, moe_kernel=kernel)
            experts._ensure_moe_quant_config_init = module._replace_quant_method = mock.Mock()


def change_in(module):
    """[..., outputs, inputs], with packed projections one below the other."""

    def product(a_slices, b_slices):
        pairs = zip(a_slices, b_slices, strict=True)
        return torch.cat([b[0].float() @ a[0].float() for a, b in pairs], -2).squeeze(0)

    if not isinstance(module, fused_moe.FusedMoEWithLoRA):
        return {"": product(module.lora_a_stacked, module.lora_b_stacked)}
    return {
        ".w13": product(module.w13_lora_a_stacked, module.w13_lora_b_stacked),
        ".w2": product(module.w2_lora_a_stacked, module.w2_lora_b_stacked),
    }


def changes_by(base, adapter, store):
    config = EngineArgs(
        base,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        dtype="bfloat16",
        enable_lora=True,
        max_lora_rank=8,
        enable_mixed_moe_lora_format=Path(base).parent.name.startswith(("gpt_oss", "gemma4")),
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
            distributed.initialize_model_parallel()
        model = initialize_model(config)
        if type(model).__name__.startswith("Transformers"):  # It learns the experts' names so.
            model.load_weights(load_file(f"{base}/model.safetensors").items())
        without_expert_kernels(model)
        worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, config)
        worker.add_adapter(LoRARequest("tuned", 1, adapter))
    return {
        name + part: change
        for name, module in worker._adapter_manager.modules.items()
        if "embed" not in name and "lm_head" not in name
        for part, change in change_in(module).items()
        if change.any()
    }


def main(arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(
            unquantized_fused_moe_method,
            "select_unquantized_moe_backend",
            return_value=(mock.Mock(), mock.Mock()),
        ),
        mock.patch.object(registry, "_run_in_subprocess", lambda work: work()),
        mock.patch.object(model_manager, "get_punica_wrapper"),
        mock.patch.object(fused_moe, "FusedMoEModularMethod"),
        mock.patch.object(fused_moe.FusedMoEWithLoRA, "set_mapping"),
    ):
        for case in arguments:
            base, adapter, out = (f"{case}/{name}" for name in ("base", "vllm", "vllm.pt"))
            try:
                torch.save(changes_by(base, adapter, f"{folder}/store"), out)
            except Exception:
                torch.save(traceback.format_exc(), out)


if __name__ == "__main__":
    main(sys.argv[1:])
