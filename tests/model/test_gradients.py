"""Raw gradients under each layout, beside transformers in fp64. Adam would hide a wrong scale."""

import itertools

import pytest
import torch
from qwen3 import losses_of, random_model
from safetensors.torch import load_file
from support import train, write_shard

SEQ_LEN = 13
ROUTER = "model.layers.0.mlp.gate.weight"


def sequences_of(count):
    return torch.randint(256, (count * SEQ_LEN + 1,)).unfold(0, SEQ_LEN + 1, SEQ_LEN)


def one_step(folder, model, sequences, changes, ranks=1):
    """The metrics, and the clipped gradients: with no momentum, Adam's first moments."""
    model.save_pretrained(folder / "start")
    tokens = torch.cat([sequences[:, :-1].flatten(), sequences[-1, -1:]])
    settings = {
        "model": folder / "start",
        "data": write_shard(folder / "tokens.bin", tokens),
        "out": folder / "run",
        "steps": 1,
        "batch": len(sequences),
        "microbatch": 1,
        "seq_len": SEQ_LEN,
        "threads": 1,
        "precision": "f32",
        "optimizer.beta1": 0,
        "optimizer.clip": 0,
        "router.aux_weight": 0,
    }
    [line] = train(settings | changes, ranks)
    moments = load_file(folder / "run/checkpoints/step-00000001/optimizer.safetensors")
    return line, {name: moments[f"{name}.exp_avg"].double() for name, _ in model.named_parameters()}


def gradients_of(model, sequences, aux_weight=0):
    losses = torch.stack([losses_of(model.double(), one) for one in sequences.split(1)]).mean(0)
    names, tensors = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(losses[0] + aux_weight * losses[1], tensors)
    return dict(zip(names, gradients, strict=True))


def assert_near(got, want):
    for name, tensor in want.items():
        assert (got[name] - tensor).norm() < 2e-5 * tensor.norm(), name


@pytest.mark.parametrize(("expert", "data", "stage"), [*itertools.product((1, 2), repeat=3)])
def test_no_layout_scales_a_gradient(tmp_path, expert, data, stage):
    model, sequences = random_model(), sequences_of(8)
    layout = {"mesh.expert": expert, "mesh.data": data, "mesh.stage": stage}
    _, got = one_step(
        tmp_path, model, sequences, layout | {"router.aux_weight": 0.1}, expert * data * stage
    )
    assert_near(got, gradients_of(model, sequences, 0.1))


def test_clipping_sees_a_huge_gradient_on_the_last_ranks_expert(tmp_path):
    model, sequences = random_model(), sequences_of(4)
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj.data[-1] *= 100
    experts.down_proj.data[-1] /= 100**2
    changes = {"mesh.expert": 2, "optimizer.clip": 0.1}
    line, got = one_step(tmp_path, model, sequences, changes, ranks=2)
    want = gradients_of(model, sequences)
    norm = torch.nn.utils.get_total_norm(want.values())
    assert want["model.layers.1.mlp.experts.down_proj"][-1].norm() > 0.99 * norm > 100
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert_near(got, {name: 0.1 / norm * tensor for name, tensor in want.items()})


@pytest.mark.parametrize("normalize", [False, True])
def test_router_and_input_gradients_match_finite_differences(tmp_path, normalize):
    model, sequences = random_model(norm_topk_prob=normalize), sequences_of(2)
    _, got = one_step(tmp_path, model, sequences, {"mesh.expert": 2}, ranks=2)
    model.double().requires_grad_(False)
    # The norm's gain scales the layer's input, so its gradient follows from the input's.
    for name in (ROUTER, "model.layers.0.post_attention_layernorm.weight"):
        values, slopes = model.get_parameter(name).view(-1), []
        for index in range(0, len(values), len(values) // 12):
            losses = []
            for change in (1e-3, -2e-3):
                values[index] += change
                losses.append(losses_of(model, sequences)[0])
            values[index] += 1e-3
            slopes.append((losses[0] - losses[1]) / 2e-3)
        # transformers rounds its norms and scores to f32, which limits the differences.
        want = torch.stack(slopes)
        assert (got[name].view(-1)[:: len(values) // 12] - want).norm() < 5e-3 * want.norm()


@pytest.mark.parametrize(("passes", "ranks"), [(1, 1), (4, 1), (1, 2), (4, 2)])
def test_repeating_a_micro_batch_leaves_the_balance_gradient_alone(tmp_path, passes, ranks):
    model, sequence = random_model(), sequences_of(1).clone()
    sequence[0, -1] = sequence[0, 0]
    model.lm_head.weight.data.zero_()  # So that only the balance loss reaches the router.
    repeated = sequence.repeat(passes * ranks, 1)
    _, got = one_step(tmp_path, model, repeated, {"router.aux_weight": 0.1}, ranks)
    assert not gradients_of(model, sequence)[ROUTER].any()
    assert_near(got, {ROUTER: gradients_of(model, sequence, 0.1)[ROUTER]})


def test_top_1_trains_its_router_without_renormalisation(tmp_path):
    model, sequences = random_model(num_experts_per_tok=1, norm_topk_prob=False), sequences_of(2)
    _, got = one_step(tmp_path, model, sequences, {})
    assert got[ROUTER].norm() > 1e-3
    assert_near(got, gradients_of(model, sequences))
