"""Trains a small MoE on a text with no balancing, with the loss and with the bias, and then a dense
model of the same active size. It prints each expert's load, and each model's held-out loss.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import turnout

MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
DENSE = MOE | {"num_experts": 0, "intermediate_size": 2 * 64}
RUNS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "no balancing": (MOE, {"aux_weight": 0}),
    "balance loss": (MOE, {"aux_weight": 0.01}),
    "balancing bias": (MOE, {"aux_weight": 0, "bias_rate": 0.001}),
    "dense": (DENSE, {}),
}
LAST_STEPS = 100


def train(options: argparse.Namespace, config: dict[str, Any], router: dict[str, Any]) -> list[Any]:
    """Returns the run's metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "config.json"), Path(scratch, "run")
        model.write_text(json.dumps(config))
        turnout.train(
            model=model,
            data=options.text,
            out=out,
            steps=options.steps,
            seed=options.seed,
            val_fraction=0.1,
            eval_every=0,
            router=router,
            on_step=lambda _: None,
            on_message=lambda line: "collapsed" in line and print(" ", line),
        )
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def show_loads(lines: list[Any]) -> None:
    for layer, steps in enumerate(zip(*(line["expert_load"] for line in lines), strict=True)):
        counts = [sum(of_expert) for of_expert in zip(*steps, strict=True)]
        shares = " ".join(f"{count / sum(counts):4.0%}" for count in counts)
        print(f"  layer {layer}: {shares}   worst {max(counts) * len(counts) / sum(counts):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte of it")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, (config, router) in RUNS.items():
        print(name, flush=True)
        lines = train(options, config, router)
        if config["num_experts"]:
            show_loads(lines[-LAST_STEPS:])
        last = lines[-1]
        print(f"  {last['val_loss']:.3f} nats a byte, with {last['rank_params'][0]:,} parameters")


if __name__ == "__main__":
    main()
