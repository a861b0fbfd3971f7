"""Fine-tunes a MoE's experts with the stock Trainer and PEFT, with and without turnout.

Each runs in a process of its own. It prints their time and memory, and how far their first
gradients differ. Without --model it makes a random Qwen3-MoE of 210M parameters that reads bytes.
"""

import argparse
import importlib
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

RANDOM_MODEL = {
    "vocab_size": 256,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
}


class Recorder(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.first_gradient = torch.empty(0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if not self.seconds:
            gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
            self.first_gradient = torch.cat(gradients)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def load(options: argparse.Namespace, implementation: str) -> tuple[Any, list[int]]:
    """The model, and the text as its tokens."""
    how = {"experts_implementation": implementation, "dtype": options.dtype}
    auto = transformers.AutoModelForCausalLM
    if options.model is None:
        config = transformers.Qwen3MoeConfig(**RANDOM_MODEL)
        return auto.from_config(config, **how), list(options.text.read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8")
    return auto.from_pretrained(options.model, **how), tokenizer(text).input_ids


def fine_tune(options: argparse.Namespace, implementation: str, folder: Path) -> None:
    if implementation == "turnout":
        importlib.import_module("turnout.hf")
    transformers.set_seed(0)
    model, tokens = load(options, implementation)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=targets)
    model = peft.get_peft_model(model, lora)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At PEFT's zeros, half of the first gradient would be zero.
            torch.nn.init.normal_(parameter, std=1e-3)

    rows = torch.tensor(tokens).unfold(0, options.length, options.length)
    arguments = transformers.TrainingArguments(
        folder / implementation,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-3,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data, recorder = [{"input_ids": row, "labels": row} for row in rows], Recorder()
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[recorder])
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    seconds = statistics.median(recorder.seconds)
    print(f"{implementation:10} {seconds:6.2f} s a step {peak:6.0f} MiB  loss {loss:.5f}")
    torch.save(recorder.first_gradient, folder / f"{implementation}.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to train on")
    parser.add_argument("--model", help="a Hugging Face folder or hub id")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        names = ("grouped_mm", "turnout")  # The first is transformers' default.
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(fine_tune, options, name, Path(scratch)).result()
        theirs, ours = (torch.load(f"{scratch}/{name}.pt") for name in names)
    print(f"the first gradients differ by {torch.dist(ours, theirs) / theirs.norm():.1e} of PEFT's")


if __name__ == "__main__":
    main()
