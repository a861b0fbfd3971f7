"""turnout beside transformers and PyTorch's optimiser, which run in fp64."""

import copy
import json

import pytest
import torch
import transformers
from qwen3 import ADAM, AUX, CLIP, Z, load, losses_of, random_model
from support import train, turnout, write_config, write_shard

STEPS, BATCH, MICROBATCH, SEQ_LEN = 3, 4, 2, 29
DECAY = 0.02


def train_in_pytorch(model, tokens):
    optimizer = torch.optim.AdamW(
        [{"params": [p], "weight_decay": DECAY * (p.dim() > 1)} for p in model.parameters()], **ADAM
    )
    for batch in tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH):
        losses = torch.stack([losses_of(model, part) for part in batch.split(MICROBATCH)]).mean(0)
        (losses[0] + AUX * losses[1] + Z * losses[2]).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        yield [*losses.tolist(), norm.item()]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm_topk_prob": False, "num_experts_per_tok": 1, "rope_theta": 50.0},
        {"tie_word_embeddings": True, "mlp_only_layers": [0], "pad_token_id": 3},
        {"decoder_sparse_step": 2, "num_hidden_layers": 3, "num_key_value_heads": 4},
        {"num_experts": 0, "rms_norm_eps": 0.01},
    ],
    ids=str,
)
def test_every_update_matches(tmp_path, changes):
    start = random_model(**changes)
    start.save_pretrained(tmp_path / "start")
    tokens = torch.randint(40, (STEPS * BATCH * SEQ_LEN + 1,))
    reference = copy.deepcopy(start).double()
    want = list(train_in_pytorch(reference, tokens))

    got = train(
        {
            "model": tmp_path / "start",
            "data": write_shard(tmp_path / "tokens.bin", tokens),
            "out": tmp_path / "run",
            "batch": BATCH,
            "microbatch": MICROBATCH,
            "seq_len": SEQ_LEN,
            "shuffle": "false",
            "precision": "f32",
            "save_dtype": "f32",
            "optimizer.schedule": "constant",
            "optimizer.lr": ADAM["lr"],
            "optimizer.beta1": ADAM["betas"][0],
            "optimizer.beta2": ADAM["betas"][1],
            "optimizer.eps": ADAM["eps"],
            "optimizer.weight_decay": DECAY,
            "optimizer.clip": CLIP,
            "router.aux_weight": AUX,
            "router.z_weight": Z,
        }
    )

    for line, wanted in zip(got, want, strict=True):
        logged = [line[key] for key in ("loss", "aux_loss", "z_loss", "grad_norm")]
        assert logged == pytest.approx(wanted, rel=1e-5)
    trained = load(tmp_path / "run" / "model")
    for name, after in reference.state_dict().items():
        update = (after - start.state_dict()[name]).norm()
        assert (trained.state_dict()[name] - after).norm() < 2e-3 * update, name
    probe = tokens[None, :SEQ_LEN]
    torch.testing.assert_close(trained(probe).logits, reference(probe).logits, atol=1e-4, rtol=0)


def test_transformers_scores_and_generates_from_a_byte_model(settings, tmp_path):
    text = "Grant of naïve 許可 🚂 .\r\n\t\x7f  under this License, each Contributor hereby grants"
    (tmp_path / "val.txt").write_bytes(text.encode())
    settings |= {"steps": 60, "val_data": tmp_path / "val.txt", "precision": "f32"}
    logged = train(settings | {"save_dtype": "f32"})[-1]["val_loss"]
    folder = settings["out"] / "model"
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)

    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == list(text.encode())
    assert tokenizer.decode(ids[0]) == text
    windows = [ids[:, at : at + 33] for at in range(0, ids.shape[1] - 1, 32)]
    total = sum(losses_of(model, window)[0].item() * (window.shape[1] - 1) for window in windows)
    assert logged == pytest.approx(total / (ids.shape[1] - 1), rel=1e-5)
    assert json.loads(turnout("eval", settings, "--json").stdout)["loss"] == pytest.approx(logged)

    theirs = model.generate(**tokenizer("the Li", return_tensors="pt"), max_new_tokens=20)
    greedy = {"prompt": "the Li", "tokens": 20, "temperature": 0, "precision": "f32"}
    assert turnout("generate", greedy, folder).stdout == tokenizer.decode(theirs[0]) + "\n"

    tokenizer.save_pretrained(folder)
    assert turnout("generate", greedy, folder).stdout == tokenizer.decode(theirs[0]) + "\n"


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"max_shard_size": "20kB"}),
        (torch.bfloat16, {"save_original_format": False}),
    ],
    ids=["f16 shards", "bf16 fused"],
)
def test_greedy_tokens_match_from_other_layouts(tmp_path, dtype, options):
    random_model(initializer_range=0.5).to(dtype).save_pretrained(tmp_path, **options)
    theirs = load(tmp_path).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=25, do_sample=False)
    greedy = {"prompt_ids": "5,6,7", "tokens": 25, "temperature": 0, "precision": "f32"}
    assert turnout("generate", greedy, tmp_path).stdout.split() == [*map(str, theirs[0].tolist())]


def test_a_loosely_typed_config_is_saved_as_transformers_wants_it(settings):
    nulls = dict.fromkeys(["head_dim", "norm_topk_prob", "decoder_sparse_step", "hidden_act"])
    write_config(settings["model"], hidden_size=32, router_aux_loss_coef=0, rms_norm_eps=1, **nulls)
    train(settings)
    assert load(settings["out"] / "model").config.rms_norm_eps == 1


def test_another_tokenizer_is_used_and_kept(tmp_path):
    random_model().save_pretrained(tmp_path / "start")
    tokenizer = (
        '{"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}\r\n'
    )
    (tmp_path / "start" / "tokenizer.json").write_bytes(tokenizer.encode())
    settings = {"model": tmp_path / "start", "out": tmp_path / "run"}
    (tmp_path / "a.txt").write_text("the words")
    assert "0 tokens" in turnout("prepare", settings | {"data": tmp_path / "a.txt"}).stdout

    train(settings | {"data": write_shard(tmp_path / "tokens.bin", [1] * 300)})
    assert (tmp_path / "run" / "model" / "tokenizer.json").read_bytes() == tokenizer.encode()
