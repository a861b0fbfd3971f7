"""A small random Qwen3-MoE in transformers, and its losses."""

import torch
import transformers
from families import load_model
from support import CONFIG

AUX, Z, CLIP = 0.05, 0.01, 0.5
# With so large an epsilon an update is nearly linear in its gradient, so a wrong scale shows.
ADAM = {"lr": 0.05, "betas": (0.9, 0.5), "eps": 0.1}


def random_model(**changes):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**CONFIG | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for tensor in model.parameters():
        if tensor.dim() == 1:
            tensor.data.uniform_(0.5, 1.5)
    return model


def load(folder):
    return load_model(folder, torch.float64)


def losses_of(model, sequences):
    """The cross-entropy, the balance loss and the z-loss."""
    logits = []
    hooks = [
        module.register_forward_hook(lambda _module, _input, output: logits.append(output[0]))
        for name, module in model.named_modules()
        if name.endswith("mlp.gate")
    ]
    scores = model(sequences[:, :-1], use_cache=False).logits
    for hook in hooks:
        hook.remove()
    balance = z = torch.zeros(())
    for layer in logits:
        chosen = layer.topk(model.config.num_experts_per_tok).indices
        share = chosen.flatten().bincount(minlength=layer.shape[1]) / chosen.numel()
        balance = balance + layer.shape[1] * (layer.softmax(-1).mean(0) * share).sum()
        z = z + layer.logsumexp(-1).square().mean()
    entropy = torch.nn.functional.cross_entropy(scores.flatten(0, 1), sequences[:, 1:].flatten())
    return torch.stack([entropy, balance, z])
