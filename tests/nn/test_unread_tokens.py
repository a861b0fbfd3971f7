"""The last layer's experts skip the tokens that have no target, and no result changes."""

import pytest
import torch
from families import BATCH, EXACT, SEQ_LEN, STEPS, make_model
from masked_data import IGNORED, write_masked
from qwen3 import AUX, Z, losses_of, random_model
from safetensors.torch import load_file
from support import loss_of, settings_in, train

EXPERTS, TOP_K = 16, 2
TRAINED = [6, SEQ_LEN]  # Under context parallelism, each of two ranks predicts one of them.


def masked(count):
    sequences = torch.randint(256, (count, SEQ_LEN + 1))
    labels = torch.full_like(sequences, IGNORED)
    labels[:, TRAINED] = sequences[:, TRAINED]
    return sequences, labels


def masked_loss(model, sequences, labels):
    logits = model(sequences[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """Settings for a model whose last experts overflow if a token with no target reaches them,
    and what transformers gives in fp64 before they are poisoned."""
    folder = tmp_path_factory.mktemp("poisoned")
    model = random_model(num_experts=EXPERTS)
    sequences, labels = masked(BATCH)
    last, routes = model.model.layers[-1].mlp, []
    last.gate.register_forward_hook(lambda _module, _input, output: routes.append(output[2]))
    losses = torch.stack([losses_of(model.double(), one) for one in sequences.split(1)]).mean(0)
    chosen = torch.stack(routes)
    losses[0] = masked_loss(model, sequences, labels)
    (losses[0] + AUX * losses[1] + Z * losses[2]).backward()
    gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    load = chosen.flatten().bincount(minlength=EXPERTS)
    needed = chosen[labels[:, 1:] != IGNORED].flatten().bincount(minlength=EXPERTS)
    assert load[needed == 0].sum() > SEQ_LEN
    last.experts.gate_up_proj.data[needed == 0] *= 1e30
    model.float().save_pretrained(folder / "model")
    settings = {
        "model": folder / "model",
        "data": write_masked(folder / "a.tokens", sequences, labels),
    }
    settings |= {"steps": 1, "router.aux_weight": AUX, "router.z_weight": Z, "optimizer.beta1": 0}
    settings["optimizer.lr"] = 1e-9  # The run scores its result, so the routes must not move.
    return EXACT | settings | {"threads": 1}, losses.tolist(), gradients, load.tolist()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "remat.save_factor=0"),
        (1, "remat.layers=true device=emulator"),
        (1, "remat.save_factor=0 device=emulator experts_device=cpu"),
        (2, "remat.save_factor=0 mesh.context=2"),
        (2, "remat.layers=true mesh.expert=2 dispatcher=all_gather"),
        (4, "remat.save_factor=0 mesh.expert=2 mesh.stage=2 dispatcher=all_to_all"),
    ],
)
def test_only_tokens_with_targets_reach_the_last_experts(poisoned, tmp_path, ranks, layout):
    settings, losses, gradients, load = poisoned
    [line] = train(settings | settings_in(layout) | {"out": tmp_path}, ranks)
    assert [line["loss"], line["aux_loss"], line["z_loss"]] == pytest.approx(losses, rel=1e-5)
    assert line["expert_load"][-1] == load
    assert line["layer_recomputed_rows"] == [BATCH * n * TOP_K for n in (SEQ_LEN, len(TRAINED))]
    # With no momentum, Adam's first moments are the gradients.
    moments = load_file(tmp_path / "checkpoints/step-00000001/optimizer.safetensors")
    for name, want in gradients.items():
        assert (moments[f"{name}.exp_avg"] - want).norm() < 2e-5 * want.norm(), name


@pytest.mark.parametrize(
    ("ranks", "given"),
    [(1, "router.capacity_factor=0.5"), (2, "mesh.expert=2 expert_copies=2 expert_copy_cost=0")],
)
def test_a_layer_with_drops_or_copies_takes_the_routes_that_it_counted(tmp_path, ranks, given):
    make_model("gpt_oss", tmp_path / "model", num_local_experts=3)
    settings = {"model": tmp_path / "model", "out": tmp_path / "run", "threads": 1}
    settings["data"] = write_masked(tmp_path / "a.tokens", *masked(STEPS * BATCH))
    line = train(EXACT | settings | settings_in(f"remat.save_factor=0 {given}"), ranks)[-1]
    kept = sum(line["expert_load"][-1]) - line["layer_dropped_routes"][-1]
    assert line["layer_recomputed_rows"][-1] == kept > BATCH * len(TRAINED) * TOP_K


def test_scoring_skips_them_too(poisoned):
    settings, losses, *_ = poisoned
    assert loss_of(settings["model"], settings["data"]) == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "ranks"),
    [
        ("gemma4_text", {}, 1),
        ("nemotron_h", {"moe_latent_size": 12, "hybrid_override_pattern": "M-*E"}, 1),
        ("gpt_oss", {"num_local_experts": 3}, 2),  # One rank has two experts, so it is busy.
    ],
)
def test_norms_projections_biases_and_copies_of_experts_train_alike(
    tmp_path, family, changes, ranks
):
    model = make_model(family, tmp_path / "model", **changes)
    sequences, labels = masked(STEPS * BATCH)
    settings = {"model": tmp_path / "model", "out": tmp_path / "run", "threads": 1}
    settings["data"] = write_masked(tmp_path / "a.tokens", sequences, labels)
    if ranks > 1:
        settings |= settings_in("mesh.expert=2 expert_copies=2 expert_copy_cost=0")
    lines = train(EXACT | settings, ranks)
    assert ranks == 1 or lines[-1]["expert_copies"][-1] > 0

    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, betas=(0.9, 0.99), eps=0.1)
    for line, batch, wanted in zip(lines, sequences.split(BATCH), labels.split(BATCH), strict=True):
        loss = masked_loss(model, batch, wanted)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], rel=2e-5
        )
        optimizer.step()
        optimizer.zero_grad()
