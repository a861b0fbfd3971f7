"""Whole runs on a GPU, beside the CPU's. They need nothing but the program."""

import argparse
import functools
import json
import math
import random
import sys
import tempfile
from pathlib import Path

from jobs import parse_names, run_jobs, run_process
from turnout._helper.prepared_file import UNTRAINED, Kind, PreparedWriter

VOCABULARY = 515
COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.05,
}
# The relative differences allowed in the loss and in the gradient's norm. bf16 has 8 bits, and the
# two devices sum and round in different places.
TOLERANCE = {"bf16": (2**-8, 2**-5), "f32": (1e-4, 1e-3)}
TIMINGS = {"step_s", "tokens_per_s", "peak_rss_bytes"}


class Skipped(Exception):
    pass


def config_of(family, unit):
    """With a `unit` of 64, attention has the head sizes of Granite, Qwen3 and DeepSeek-V3."""
    own = {
        "granitemoe": {
            "num_local_experts": 8,
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
        "qwen3_moe": {"num_experts": 8, "head_dim": 2 * unit, "norm_topk_prob": True},
        "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 3 * unit},
        "mixtral": {"num_local_experts": 8, "sliding_window": unit + 3},
        "olmoe": {"num_experts": 8},
        "deepseek_v3": {
            "n_routed_experts": 8,
            "n_group": 4,
            "topk_group": 2,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 3 * unit,
            "kv_lora_rank": 2 * unit,
            "qk_rope_head_dim": unit,
            "qk_nope_head_dim": 2 * unit,
            "v_head_dim": 2 * unit,
        },
        "qwen3_next": {
            "num_experts": 8,
            "head_dim": 4 * unit,
            "full_attention_interval": 2,
            "linear_key_head_dim": 2 * unit,
            "linear_value_head_dim": 2 * unit,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "shared_expert_intermediate_size": unit,
        },
        "gpt_oss": {"num_local_experts": 8, "head_dim": unit, "sliding_window": unit + 3},
        "gemma4_text": {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "num_experts_per_tok": None,
            "head_dim": 4 * unit,
            "global_head_dim": 8 * unit,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        },
        "nemotron_h": {
            "hybrid_override_pattern": "ME*",
            "head_dim": 2 * unit,
            "mamba_num_heads": 4,
            "mamba_head_dim": unit,
            "ssm_state_size": 2 * unit,
            "n_groups": 2,
            "moe_latent_size": unit,
            "moe_shared_expert_intermediate_size": unit,
        },
        "lfm2_moe": {
            "num_experts": 8,
            "num_dense_layers": 1,
            "layer_types": ["conv", "full_attention"],
        },
    }[family]
    widths = {"hidden_size": 4 * unit, "intermediate_size": 2 * unit}
    if family not in ("granitemoe", "mixtral", "olmoe", "gpt_oss"):
        widths["moe_intermediate_size"] = 2 * unit
    return {"model_type": family, **COMMON, **widths, **own}


def write_chats(path, longest, kind=Kind.CHATS):
    """Prompts that are not trained on, and replies that count upwards, so that the loss falls. In a
    pair, the rejected reply counts downwards."""
    draw = random.Random(0)
    with path.open("wb") as file:
        writer = PreparedWriter(file)
        for _ in range(160):
            start, length = draw.randrange(40), draw.randrange(4, longest)
            ids = [(start + 3 * i) % VOCABULARY for i in range(length)]
            prompt, reply = [each | UNTRAINED for each in ids[: length // 3]], ids[length // 3 :]
            for each in (reply, reply[::-1]) if kind == Kind.PAIRS else (reply,):
                writer.add(prompt + each)
        writer.finish(kind, {})
    return path


class Lab:
    """A folder with a random model's config and chats, in which to run the program."""

    def __init__(self, folder, options, family="qwen3_moe"):
        self.folder, self.gpu, self.seconds = Path(folder), options.device, options.seconds
        unit = 8 if self.gpu == "emulator" else 64
        (self.folder / "config.json").write_text(json.dumps(config_of(family, unit)))
        self.scoring = {"data": write_chats(self.folder / "chats.tokens", 4 * unit)}
        self.scoring["seq_len"] = 5 * unit
        self.settings = self.scoring | {
            "model": self.folder / "config.json",
            "steps": 3,
            "batch": 4,
            "microbatch": 1,
            "val_fraction": 0.05,
            "eval_every": 1,
            "optimizer.schedule": "constant",
            "optimizer.warmup": 0,
            "optimizer.lr": 3e-4,
        }

    def turnout(self, verb, settings, *words):
        flags = [f"--{name}={value}" for name, value in (settings | {"threads": 2}).items()]
        printed, cause = run_process(["turnout", verb, *words, *flags], self.seconds)
        assert cause is None, f"turnout {verb}: {cause}\n{printed}"
        assert "plain" not in printed, f"a fast kernel gave way\n{printed}"
        return printed

    def train(self, out, device, changes):
        """Each step's metrics, without its timings."""
        self.turnout(
            "train", self.settings | changes | {"out": self.folder / out, "device": device}
        )
        lines = map(json.loads, (self.folder / out / "metrics.jsonl").read_text().splitlines())
        return [{key: line[key] for key in line.keys() - TIMINGS} for line in lines]

    def base(self):
        self.train("base", "cpu", {"steps": 1})
        return self.folder / "base/model"

    def tensor_files(self, out):
        last = max((self.folder / out / "checkpoints").glob("step-*"))
        return [file.read_bytes() for file in sorted(last.glob("*.safetensors"))]


def compare(got, want, precision):
    loss, norm = TOLERANCE[precision]
    worst = {}
    for key, most in (("loss", loss), ("val_loss", loss), ("grad_norm", norm)):
        errors = [abs(a[key] / b[key] - 1) for a, b in zip(got, want, strict=True)]
        assert all(each <= most for each in errors), f"{key} is off by {errors}, over {most:.1e}"
        worst[key] = max(errors)
    return ", ".join(f"{key} within {error:.1e}" for key, error in worst.items())


def with_base(lab, changes):
    if "dpo.beta" in changes:
        longest = lab.scoring["seq_len"] // 2
        changes = changes | {"data": write_chats(lab.folder / "pairs.tokens", longest, Kind.PAIRS)}
    return changes | {"model": lab.base()} if "lora.rank" in changes else changes


def follows_the_cpu(changes, lab, index=""):
    changes = with_base(lab, changes)
    one_rank = {key: value for key, value in changes.items() if not key.startswith("mesh.")}
    # Router losses are taken over each pass, which is one sequence under every layout.
    want = lab.train("cpu", "cpu", one_rank)
    got = lab.train("gpu", lab.gpu + index, changes)
    return compare(got, want, changes.get("precision", "bf16"))


def on_one_gpu(changes, lab):
    return follows_the_cpu(changes, lab, ":0")


def on_two_gpus(changes, lab):
    if lab.gpu == "cuda" and "cuda:1" not in run_process(["turnout", "info"], lab.seconds)[0]:
        raise Skipped("NCCL needs two GPUs")
    return follows_the_cpu(changes, lab)


def resumes_to_the_bit(changes, lab):
    changes = with_base(lab, changes)
    device = f"{lab.gpu}:0"
    want = lab.train("whole", device, changes)
    lab.train("resumed", device, changes | {"steps": 1})
    assert lab.train("resumed", device, changes) == want, "the metrics differ"
    files = lab.tensor_files("whole")
    assert files, "there is no checkpoint"
    assert lab.tensor_files("resumed") == files, "the checkpoints differ"
    return "no bit differs"


def moves_between_devices(lab):
    want = lab.train("cpu", "cpu", {})
    for steps, device in enumerate((lab.gpu, "cpu", lab.gpu), 1):
        got = lab.train("moved", device, {"steps": steps})
    return compare(got, want, "bf16")


def scores_and_generates(lab):
    model = lab.base()

    def on(device, precision):
        common = {"device": device, "precision": precision}
        scored = lab.turnout("eval", lab.scoring | common | {"model": model}, "--json")
        words = [model, "--prompt_ids", 5, 8, 11, "--tokens=12", "--temperature=0"]
        [ids] = (x for x in lab.turnout("generate", common, *words).splitlines() if x[:1].isdigit())
        return json.loads(scored[scored.index("{") :])["loss"], ids

    for precision, (most, _) in TOLERANCE.items():
        (loss, ids), (want_loss, want_ids) = on(lab.gpu, precision), on("cpu", precision)
        assert math.isclose(loss, want_loss, rel_tol=most), (precision, loss, want_loss)
        # In bf16 two nearly equal logits may change places.
        assert ids == want_ids or precision == "bf16", (ids, want_ids)
    return "as on the CPU"


def check(function, *arguments, family="qwen3_moe"):
    return functools.partial(function, *arguments), family


LORA, F32 = {"lora.rank": 16}, {"precision": "f32"}
LOW_BIT = LORA | {"quantize": "4bit", "optimizer.state": "8bit"}
DPO = {"dpo.beta": 0.1}
ON_HOST = {"experts_device": "cpu"}
FAMILIES = "qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe", "deepseek_v3"
FAMILIES += "qwen3_next", "gpt_oss", "gemma4_text", "nemotron_h", "lfm2_moe"
LAYOUTS = {
    "expert": {"mesh.expert": 2, "overlap": "false"},
    "expert-overlap-lora": {"mesh.expert": 2, "overlap": "true"} | LORA,
    "stage": {"mesh.stage": 2},
    "fsdp": {"mesh.fsdp": 2},
    "data": {"mesh.data": 2},
    "expert-copies": {"mesh.expert": 2, "expert_copies": 2, "expert_copy_cost": 0},
    "context": {"mesh.context": 2, "mesh.expert": 2},
    "fsdp-low-bit": {"mesh.fsdp": 2} | LOW_BIT,
    "stage-dpo": {"mesh.stage": 2} | DPO | F32,
    "expert-on-host": {"mesh.expert": 2} | ON_HOST,
}
STAGES = {
    "runs": {
        **{each: check(follows_the_cpu, {}, family=each) for each in FAMILIES},
        "f32": check(follows_the_cpu, F32),
        "f32-deepseek_v3": check(follows_the_cpu, F32, family="deepseek_v3"),
        "lora": check(follows_the_cpu, LORA, family="granitemoe"),
        "lora-odd-remat": check(follows_the_cpu, {"lora.rank": 3, "remat.layers": "true"}),
        "low-bit": check(follows_the_cpu, LOW_BIT),
        "on-host": check(follows_the_cpu, LOW_BIT | ON_HOST, family="deepseek_v3"),
        "dpo": check(follows_the_cpu, DPO | F32),
        "dpo-on-host": check(follows_the_cpu, DPO | F32 | LOW_BIT | ON_HOST, family="granitemoe"),
        "capacity": check(follows_the_cpu, F32 | {"router.preset": "deepspeed"}),
        "eval-generate": check(scores_and_generates),
        "eval-generate-qwen3_next": check(scores_and_generates, family="qwen3_next"),
        "eval-generate-deepseek_v3": check(scores_and_generates, family="deepseek_v3"),
    },
    "resume": {
        "resume": check(resumes_to_the_bit, {}),
        "resume-lora": check(resumes_to_the_bit, LORA, family="granitemoe"),
        "resume-deepseek_v3": check(resumes_to_the_bit, {}, family="deepseek_v3"),
        "resume-nemotron_h": check(resumes_to_the_bit, {}, family="nemotron_h"),
        "resume-ranks": check(resumes_to_the_bit, {"mesh.expert": 2, "overlap": "true"}),
        "resume-on-host": check(resumes_to_the_bit, LOW_BIT | ON_HOST),
        "resume-dpo": check(resumes_to_the_bit, DPO | LORA),
        "resume-elsewhere": check(moves_between_devices),
    },
    "ranks": {
        **{f"shared-{name}": check(on_one_gpu, each) for name, each in LAYOUTS.items()},
        **{f"nccl-{name}": check(on_two_gpus, each) for name, each in LAYOUTS.items()},
        "shared-context-qwen3_next": check(on_one_gpu, {"mesh.context": 2}, family="qwen3_next"),
    },
}
CHECKS = {name: each for stage in STAGES.values() for name, each in stage.items()}


def run_check(name, options):
    function, family = CHECKS[name]
    with tempfile.TemporaryDirectory() as folder:
        try:
            return True, f"passed   {name}: {function(Lab(folder, options, family))}"
        except Skipped as reason:
            return True, f"skipped  {name}: {reason}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "emulator"], default="cuda")
    parser.add_argument("--stage", choices=STAGES, help="in place of names")
    options = parse_names(parser, CHECKS)
    names = STAGES[options.stage] if options.stage else options.names
    return run_jobs(lambda name: run_check(name, options), names)


if __name__ == "__main__":
    sys.exit(main())
