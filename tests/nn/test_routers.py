"""Training with other routers than Qwen3-MoE's, and with recomputation."""

import json
import math
import shutil

import pytest
import torch
import transformers
from dense_gate import dense_layer
from qwen3 import ADAM, AUX, Z, load, random_model
from safetensors.torch import load_file
from support import ROOT, metrics, refusal, results, train, turnout, write_config, write_shard

ELABORATE = {
    "router.score": "sigmoid",
    "router.bias_rate": 0.01,
    "router.noise": "gaussian",
    "router.jitter": 0.1,
    "router.capacity_factor": 0.9,
    "router.drop_policy": "random",
    "router.balance_loss": "batch",
    "router.shared_width": 6,
    "router.residual": "true",
}


class DenseMoE(torch.nn.Module):
    """Stands in a transformers block, with a checkpoint's tensors."""

    def __init__(self, tensors, options):
        super().__init__()
        self.tensors, self.options, self.routings = tensors, options, []
        self.previous_counts = torch.zeros(len(tensors["gate.weight"]))

    def forward(self, x):
        named = dict(self.tensors)
        if "shared_experts.up_proj.weight" in named:
            gate, up, down = (
                named[f"shared_experts.{p}_proj.weight"] for p in ("gate", "up", "down")
            )
            named["shared_experts.gate_up_proj"] = torch.cat([gate, up])[None]
            named["shared_experts.down_proj"] = down[None]
        bias = named.get("gate.e_score_correction_bias")
        state = {"bias": bias, "previous_counts": self.previous_counts}
        out, routing = dense_layer(x, named, 2, **state, **self.options)
        self.routings.append(routing)
        return out


def dense_model(tensors, options):
    model = random_model(num_experts=6).double()
    for index, block in enumerate(model.model.layers):
        prefix = f"model.layers.{index}.mlp."
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        block.mlp = DenseMoE(own, options)
    model.load_state_dict({k: v for k, v in tensors.items() if ".mlp." not in k}, assign=True)
    return model


@pytest.mark.parametrize(
    ("options", "layer"),
    [
        (
            {
                "score": "sigmoid",
                "groups": 3,
                "top_groups": 2,
                "scale": 2.5,
                "balance_loss": "sequence",
            },
            {"bias_rate": 0.02, "shared_width": 7},
        ),
        (
            {"capacity_factor": 0.8, "normalize_after_drop": True, "balance_loss": "first_choice"},
            {"shared_width": 7, "residual": True},
        ),
        ({"capacity_factor": 0.7, "drop_policy": "priority", "balance_loss": "batch"}, {}),
    ],
    ids=["deepseek", "residual", "batch"],
)
def test_every_update_matches_a_dense_reference(tmp_path, options, layer):
    tokens = torch.randint(256, (3 * 4 * 16 + 1,))
    settings = {f"router.{name}": value for name, value in (options | layer).items()} | {
        "model": write_config(tmp_path / "config.json", num_experts=6),
        "data": write_shard(tmp_path / "tokens.bin", tokens),
        "batch": 4,
        "microbatch": 2,
        "seq_len": 16,
        "shuffle": "false",
        "precision": "f32",
        "router.aux_weight": AUX,
        "router.z_weight": Z,
    }
    adam = {"schedule": "constant", "weight_decay": 0, "clip": 0, "eps": ADAM["eps"], "beta2": 0.5}
    settings |= {f"optimizer.{name}": value for name, value in adam.items()}

    def run(name, changes):
        lines = train(settings | changes | {"out": tmp_path / name})
        return lines, load_file(max((tmp_path / name).glob("checkpoints/*/model.safetensors")))

    _, start = run("start", {"steps": 1, "optimizer.lr": 0})
    lines, got = run("run", {"steps": 3, "optimizer.lr": ADAM["lr"]})
    biases = [name for name in start if name.endswith("correction_bias")]
    tensors = {k: torch.nn.Parameter(v.double()) for k, v in start.items()}
    tensors |= {name: torch.zeros(6) for name in biases}
    model = dense_model(tensors, options)
    optimizer = torch.optim.Adam([v for v in tensors.values() if v.requires_grad], **ADAM)
    layers = [block.mlp for block in model.model.layers]
    for line, batch in zip(lines, tokens.unfold(0, 17, 16).split(4), strict=True):
        scores = torch.cat([model(part[:, :-1], use_cache=False).logits for part in batch.split(2)])
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())
        routings = [routing for moe in layers for routing in moe.routings]
        aux, z = (sum(getattr(r, name) for r in routings) / 2 for name in ("aux_loss", "z_loss"))
        (loss + AUX * aux + Z * z).backward()
        optimizer.step()
        optimizer.zero_grad()
        logged = [line[name] for name in ("loss", "aux_loss", "z_loss")]
        assert logged == pytest.approx([loss.item(), aux.item(), z.item()], rel=1e-5)
        assert line["dropped_routes"] == sum(routing.dropped for routing in routings)
        for moe, logged_counts in zip(layers, line["expert_load"], strict=True):
            counts = moe.previous_counts = sum(routing.counts for routing in moe.routings)
            assert counts.tolist() == logged_counts
            if biases:
                step = layer["bias_rate"] * (counts.float().mean() - counts).sign()
                moe.tensors["gate.e_score_correction_bias"] += step
            moe.routings.clear()
    for name, want in tensors.items():
        update = (want if name in biases else want - start[name]).norm()
        assert (got[name] - want).norm() < 2e-3 * update, name


def test_recomputation_stops_and_validation_change_no_bit(settings, tmp_path):
    settings |= ELABORATE | {"microbatch": 2, "val_fraction": 0.1, "eval_every": 0}

    def outcome(name, *runs):
        for changes in runs:
            changed = settings | {"out": tmp_path / name, "optimizer.schedule": "constant"}
            train(changed | changes)
        lines, files = results(tmp_path / name)
        rows = {line["recomputed_rows"] for line in lines[-4:]}
        kept = [
            {k: v for k, v in x.items() if "recomputed" not in k and k != "val_loss"} for x in lines
        ]
        return (kept, files), rows, {2 * 4 * 32 * 2 - line["dropped_routes"] for line in lines[-4:]}

    want, rows, routed = outcome("plain", {})
    assert rows == {0}
    assert outcome("none", {"remat.save_factor": 0, "threads": 3})[:2] == (want, routed)
    half = {count - 2 * 4 * 32 for count in routed}
    assert outcome("half", {"remat.save_factor": 0.5, "eval_every": 2})[:2] == (want, half)
    assert outcome("layers", {"steps": 3}, {"remat.layers": "true"})[:2] == (want, routed)


@pytest.mark.parametrize(
    "setting",
    [
        {"score": "sigmoid"},
        {"scale": 2},
        {"groups": 5, "top_groups": 3},
        {"capacity_factor": 0.5},
        {"force": "balance"},
        {"bias_rate": 0.01},
        {"shared_width": 4},
    ],
    ids=str,
)
def test_a_router_that_transformers_lacks_is_announced_and_not_loaded_by_it(settings, setting):
    plain = settings | {"val_fraction": 0.1, "save_dtype": "f32"}
    done = turnout("train", plain | {f"router.{name}": value for name, value in setting.items()})
    assert f"cannot express router.{next(iter(setting))}" in done.stderr
    for folder in (settings["out"] / "model", max(settings["out"].glob("checkpoints/*"))):
        for loader in (transformers.AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM):
            with pytest.raises(Exception, match=r"turnout_qwen3_moe|only turnout can run"):
                loader.from_pretrained(folder)
    scored = json.loads(turnout("eval", plain, "--json").stdout)["loss"]
    assert scored == metrics(settings["out"])[-1]["val_loss"]
    assert turnout("generate", {"tokens": 3}, settings["out"]).stdout


def test_options_that_act_only_in_training_leave_a_folder_for_transformers(settings, tmp_path):
    text = (ROOT / "LICENSE").read_bytes()[500:533]
    (tmp_path / "val.txt").write_bytes(text)
    options = {"preset": "deepspeed", "normalize": False, "noise": "gumbel_second", "jitter": 0.01}
    options |= {"capacity_factor": 0.5, "eval_capacity_factor": "inf"}
    settings |= {f"router.{name}": value for name, value in options.items()}
    settings |= {"val_data": tmp_path / "val.txt", "precision": "f32", "save_dtype": "f32"}
    assert not turnout("train", settings).stderr
    last, ids = metrics(settings["out"])[-1], torch.tensor([list(text)])
    assert last["dropped_routes"] > 0
    loss = load(settings["out"] / "model")(ids, labels=ids).loss.item()
    assert last["val_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_bias_can_be_added_to_trained_weights_and_is_exported_in_f32(settings, tmp_path):
    random_model().save_pretrained(tmp_path / "start")
    settings |= {"model": tmp_path / "start", "steps": 1, "router.force": "collapse"}
    assert "only for a random start" in refusal("train", settings | {"router.shared_width": 4})
    train(settings | {"router.bias_rate": 0.001})
    second = {"model": settings["out"] / "model", "out": tmp_path / "second"}
    train(settings | second)
    for out in (settings["out"], second["out"]):
        tensors = load_file(out / "model" / "model.safetensors")
        bias = tensors["model.layers.0.mlp.gate.e_score_correction_bias"]
        assert torch.equal(bias, 0.001 * torch.tensor([-1, -1, 1, 1, 1]))


def test_forced_loads_are_measured_and_a_collapse_is_warned_of_once(settings, tmp_path):
    done = turnout("train", settings | {"router.force": "collapse"})
    assert done.stderr.count("has collapsed") == 1
    resumed = turnout("train", settings | {"router.force": "collapse", "steps": 9})
    assert "has collapsed" not in resumed.stderr
    line = metrics(settings["out"])[0]
    assert (line["worst_load"], line["dead_experts"]) == ([2.5, 2.5], [3, 3])
    assert line["load_entropy"] == pytest.approx([math.log(2, 5)] * 2)

    even = settings | {
        "router.force": "balance",
        "out": tmp_path / "even",
        "batch": 5,
        "microbatch": 1,
    }
    assert "collapsed" not in turnout("train", even).stderr
    assert metrics(even["out"])[0]["expert_load"] == [[64] * 5] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"router.preset": "tutel", "router.capacity_factor": 0.01}, "get no gradient"),
        ({"router.drop_policy": "probs"}, "router.drop_policy does nothing"),
    ],
)
def test_settings_that_do_nothing_useful_are_warned_of_once(settings, changes, words):
    assert turnout("train", settings | changes).stderr.count(words) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"router.groups": 2, "router.top_groups": 1}, "router.groups is 2; it must divide the 5"),
        ({"router.capacity_factor": -1}, "router.capacity_factor is -1"),
        ({"router.residual": "true"}, "router.shared_width is not set"),
        ({"router.scor": "sigmoid"}, "did you mean 'router.score'"),
    ],
)
def test_impossible_routers_are_refused_by_name(settings, changes, words):
    assert words in refusal("train", settings | changes)
    assert not settings["out"].exists()


def test_inherited_settings_survive_a_resume_and_yield_to_given_ones(settings, tmp_path):
    limits = {"capacity_factor": 0.5, "eval_capacity_factor": 0.5, "groups": 5, "top_groups": 3}
    settings |= {"optimizer.schedule": "constant", "val_fraction": 0.1, "steps": 2}
    first = {f"router.{name}": value for name, value in limits.items()} | {"microbatch": 1}
    logged = train(settings | first | {"save_dtype": "f32"})[-1]["val_loss"]

    def score(**router):
        given = {name: settings[name] for name in ("data", "out", "val_fraction")}
        given |= {f"router.{name}": value for name, value in router.items()}
        return json.loads(turnout("eval", given, "--json").stdout)["loss"]

    assert score() == logged != score(capacity_factor="inf") == score(eval_capacity_factor="inf")
    assert score(groups=1) == score(top_groups=5)

    # This run's checkpoints are ordinary Qwen3-MoE folders, which hold none of the settings.
    del settings["model"]
    settings |= {
        "from": settings["out"],
        "router.eval_capacity_factor": "inf",
        "router.top_groups": 5,
    }
    train(settings | {"out": tmp_path / "unbroken", "steps": 4})
    train(settings | {"out": tmp_path / "resumed"})
    assert train(settings | {"out": tmp_path / "resumed", "steps": 4})[-1]["dropped_routes"] > 0
    assert results(tmp_path / "resumed") == results(tmp_path / "unbroken")


def test_a_resume_refuses_another_router(settings):
    train(settings)
    assert "its router.noise is none" in refusal("train", settings | {"router.noise": "gaussian"})


def test_a_stored_run_with_its_own_router_resumes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "router-v1", tmp_path / "fixture")
    turnout("train", {}, "run.toml", cwd=fixture)
    want = json.loads((fixture / "losses.json").read_text())
    assert [line["loss"] for line in metrics(fixture / "out")] == pytest.approx(want, rel=1e-5)

    file = fixture / "out" / "model" / "config.json"
    config = json.loads(file.read_text())
    config["turnout_router"]["format_version"] = 2
    file.write_text(json.dumps(config))
    assert "upgrade turnout" in refusal("generate", {}, file.parent)
