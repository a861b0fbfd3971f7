"""Multi-token prediction beside transformers' MtpLayer, in fp64."""

import json

import pytest
import torch
from masked_data import IGNORED, write_masked
from qwen3 import random_model
from safetensors.torch import load_file
from support import train, turnout, write_config, write_shard
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

DEPTH, WEIGHT, SEQ_LEN, BATCH = 2, 0.3, 13, 4
RENAMED = {"mtp_block.": "", "post_norm.": "shared_head.norm."}


def stored_name(depth, name):
    for theirs, ours in RENAMED.items():
        name = name.replace(theirs, ours)
    return f"model.layers.{2 + depth}.{name}"


def reference_from(model, stored):
    """The model's parameters and its MTP layers', under DeepSeek's names."""
    trunk = model.model
    kinds = type(trunk.layers[0]), type(trunk.norm)
    layers = [MtpLayer(model.config, *kinds, 1) for _ in range(DEPTH)]
    parameters = dict(model.named_parameters())
    for depth, layer in enumerate(layers):
        parameters |= {stored_name(depth, name): p for name, p in layer.named_parameters()}
    assert set(parameters) == set(stored)
    for name, parameter in parameters.items():
        parameter.data = stored[name].double()
    return layers, parameters


def losses_of(model, layers, sequences, labels):
    trunk = model.model
    hidden = trunk(sequences[:, :-1], use_cache=False).last_hidden_state
    for depth in range(DEPTH + 1):
        if depth > 0:
            positions = torch.arange(depth, SEQ_LEN)[None]
            embedded = trunk.embed_tokens(sequences[:, depth:-1])
            rotary = trunk.rotary_emb(embedded, positions)
            hidden = layers[depth - 1](embedded, hidden[:, :-1], rotary, None, positions, None)
        logits = model.lm_head(hidden).flatten(0, 1)
        yield torch.nn.functional.cross_entropy(logits, labels[:, depth + 1 :].flatten())


@pytest.mark.parametrize(
    ("tied", "ranks", "masks"), [(False, 1, False), (True, 4, False), (False, 1, True)]
)
def test_losses_and_gradients_match(tmp_path, tied, ranks, masks):
    model = random_model(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "start")
    tokens = torch.randint(40, (BATCH * SEQ_LEN + 1,))
    sequences = labels = tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)
    data = write_shard(tmp_path / "tokens.bin", tokens)
    if masks:  # Each depth reads hidden states that have no target at the depth before.
        labels = sequences.where(torch.arange(SEQ_LEN + 1) % 4 == 3, IGNORED)
        data = write_masked(tmp_path / "a.tokens", sequences, labels)
    settings = {
        "data": data,
        "val_fraction": 0,
        "batch": BATCH,
        "microbatch": 1,
        "seq_len": SEQ_LEN,
        "steps": 1,
        "precision": "f32",
        "save_dtype": "f32",
        "mtp.depth": DEPTH,
        "mtp.weight": WEIGHT,
        "router.aux_weight": 0,
        "optimizer.lr": 0.05,
        "optimizer.clip": 0,
        "optimizer.beta1": 0,  # The first moment is then the gradient.
    }
    train(settings | {"model": tmp_path / "start", "out": tmp_path / "first"})
    settings |= {"model": tmp_path / "first" / "model", "out": tmp_path / "second"}
    [line] = train(settings | ({"mesh.stage": 2, "mesh.expert": 2} if ranks > 1 else {}), ranks)

    last = "checkpoints/step-00000001"
    layers, parameters = reference_from(
        model, load_file(tmp_path / "first" / last / "model.safetensors")
    )
    main, *ahead = losses_of(model, layers, sequences, labels)
    (main + WEIGHT * sum(ahead) / DEPTH).backward()
    want = [loss.item() for loss in (main, sum(ahead) / DEPTH, *ahead)]
    assert [line["loss"], line["mtp_loss"], *line["mtp_losses"]] == pytest.approx(want, rel=1e-5)
    moments = load_file(tmp_path / "second" / last / "optimizer.safetensors")
    for name, parameter in parameters.items():
        error = (moments[name + ".exp_avg"] - parameter.grad).norm()
        assert error < 1e-4 * parameter.grad.norm(), name


def test_the_export_has_deepseeks_names_and_still_loads(settings, tmp_path):
    train(settings | {"mtp.depth": 1})
    folder = settings["out"] / "model"
    stored = load_file(folder / "model.safetensors")
    layer = "model.layers.2."
    assert torch.equal(stored[layer + "embed_tokens.weight"], stored["model.embed_tokens.weight"])
    assert torch.equal(stored[layer + "shared_head.head.weight"], stored["lm_head.weight"])
    assert layer + "mlp.experts.4.up_proj.weight" in stored
    assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 1
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert all(name.startswith(layer) for name in report["unexpected_keys"])
    turnout("generate", {"tokens": 3}, folder)

    train(settings | {"model": folder, "out": tmp_path / "plain"})
    config = json.loads((tmp_path / "plain" / "model" / "config.json").read_text())
    assert config["num_nextn_predict_layers"] == 1


def test_nothing_is_predicted_or_routed_across_a_documents_end(settings, tmp_path):
    for name, text in {"a": "abcde", "b": "fghi"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    write_config(settings["model"], num_nextn_predict_layers=3)
    settings |= {"data": tmp_path / "?.txt", "seq_len": 8, "batch": 1, "steps": 1, "mtp.depth": 2}
    [line] = train(settings)
    # Of abcde and fgh, each depth loses one more token from each.
    assert [sum(counts) for counts in line["expert_load"]] == [2 * n for n in (8, 8, 6, 4)]
