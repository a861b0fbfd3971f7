"""DPO beside TRL's DPOTrainer, under other layouts, and across stops."""

import copy
import json
import math
import random
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from chats import chat_of, make_chat_model, write_jsonl
from families import EXACT, assert_same_updates, load_model, make_model
from safetensors.torch import load_file
from support import metrics, refusal, results, train, turnout, write_shard
from turnout._helper.prepared_file import UNTRAINED, Kind, PreparedWriter

TRL_NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "reward_accuracy": "rewards/accuracies",
}
TEXTS = [
    ("Say: the work", "the work", "a work of the licence"),
    ("What?", "A grant.", "No."),
    ("é", "Yes, of course", "Yes, or not"),
    ("Copy it", "it", "that"),
    ("Who may use it, and for what?", "Anyone.", "The author"),
]


def train_with_trl(model, tokenizer, records, folder):
    """Each of three steps takes all the records. Returns what it logged."""
    config = trl.DPOConfig(
        folder,
        beta=0.3,
        max_steps=3,
        per_device_train_batch_size=len(records),
        learning_rate=0.01,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        adam_beta2=0.99,
        adam_epsilon=0.1,
        max_grad_norm=1e9,
        router_aux_loss_coef=0,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(records)
    reference = None if isinstance(model, peft.PeftModel) else copy.deepcopy(model)
    trainer = trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:3]


@pytest.mark.lengthy
@pytest.mark.parametrize("has_adapter", [False, True])
def test_losses_rewards_and_updates_are_trls(tmp_path, has_adapter):
    start = make_chat_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(start, pad_token="</s>")
    model, weights = load_model(start), "model/model.safetensors"
    if has_adapter:  # It is part of the reference, since the run begins with it.
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model, weights = peft.get_peft_model(model, lora), "adapter/adapter_model.safetensors"
        model.save_pretrained(start := tmp_path / "adapter")
        records = [{"chosen": f"{q} {a}", "rejected": f"{q} {b}"} for q, a, b in TEXTS]
    else:
        records = [
            {"prompt": chat_of(q), "chosen": chat_of(q, a)[1:], "rejected": chat_of(q, b)[1:]}
            for q, a, b in TEXTS
        ]
    data, out = write_jsonl(tmp_path / "pairs.jsonl", records), tmp_path / "run"
    # Two sequences hold three pairs and two, so a mean over sequences would differ.
    settings = {"steps": 3, "seq_len": 125 if has_adapter else 220, "optimizer.lr": 0.01}
    settings |= {"model": start, "data": data, "out": out, "dpo.beta": 0.3}
    assert "are 3 epochs" in turnout("train", EXACT | settings).stdout

    log = train_with_trl(model, tokenizer, records, tmp_path / "trl")
    for got, want in zip(metrics(out), log, strict=True):
        # The first step's rewards are all 0, so rounding decides its accuracy.
        for ours, theirs in list(TRL_NAMES.items())[: -1 if got["step"] == 1 else None]:
            assert got[ours] == pytest.approx(want[theirs], rel=1e-4, abs=1e-5), ours
    model.save_pretrained(tmp_path / "theirs")
    name = weights.partition("/")[2]
    assert_same_updates(*map(load_file, (out / weights, tmp_path / "theirs" / name, start / name)))


def write_pairs(path, count, seed=0):
    """After a prompt of any tokens, the chosen reply has low ids, and the rejected high ones."""
    draw = random.Random(seed)
    with path.open("wb") as file:
        writer = PreparedWriter(file)
        for _ in range(count):
            prompt = [draw.randrange(300) | UNTRAINED for _ in range(draw.randint(2, 5))]
            for ids in (range(8), range(8, 16)):
                writer.add(prompt + draw.choices(ids, k=draw.randint(1, 6)))
        writer.finish(Kind.PAIRS, {})
    return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    torch.manual_seed(0)
    make_model("qwen3_moe", folder / "base")
    return EXACT | {
        "model": folder / "base",
        "data": write_pairs(folder / "train.tokens", 40),
        "val_data": write_pairs(folder / "held.tokens", 9, seed=1),
        "steps": 4,
        "batch": 4,
        "seq_len": 32,
        "eval_every": 2,
        "shuffle": "true",
        "threads": 1,
    }


@pytest.fixture
def pairs(inputs, tmp_path):
    base = shutil.copytree(inputs["model"], tmp_path / "base")
    return inputs | {"model": base, "out": tmp_path / "run"}


def figures(lines):
    return [
        value
        for line in lines
        for key, value in line.items()
        if key.endswith(("_reward", "_margin", "val_loss")) or key in ("loss", "grad_norm")
    ]


def scored(model, **settings):
    done = turnout("eval", {"precision": "f32", "threads": 1} | settings, model, "--json")
    return json.loads(done.stdout)


LOW_BIT = {"lora.rank": 2, "quantize": "8bit"}


@pytest.mark.parametrize(
    ("common", "layout", "ranks"),
    [
        ({}, {"mesh.data": 2}, 2),
        ({}, {"mesh.stage": 2, "mesh.expert": 2, "overlap": "true"}, 4),
        ({}, {"mesh.stage": 2, "pipeline.schedule": "zero_bubble"}, 2),
        (LOW_BIT, {"mesh.fsdp": 2, "remat.layers": "true"}, 2),
        ({"steps": 2}, {"device": "emulator", "mesh.stage": 2}, 1),
    ],
)
def test_a_layout_or_device_gives_one_cpus_figures(pairs, tmp_path, common, layout, ranks):
    want = train(pairs | common)
    got = train(pairs | common | layout | {"out": tmp_path / "other"}, ranks)
    assert want[0]["start_val_loss"] == pytest.approx(math.log(2))
    assert want[-1]["val_reward_margin"] > 0
    assert figures(got) == pytest.approx(figures(want), rel=1e-4, abs=1e-5)


def test_a_run_resumes_to_the_bit_without_its_reference_model(pairs, tmp_path):
    pairs |= {"precision": "bf16"}
    train(pairs | {"out": tmp_path / "unbroken"})
    # Each of these attempts has time for one micro-batch of the reference's scores.
    sizes = []
    for _ in range(2):
        turnout("train", pairs | {"time_limit": 0.001}, status=75)
        sizes.append((pairs["out"] / "reference.scores").stat().st_size)
    assert sizes[0] < sizes[1] < (tmp_path / "unbroken/reference.scores").stat().st_size
    while not metrics(pairs["out"]):
        turnout("train", pairs | {"time_limit": 0.001}, status=75)
    shutil.rmtree(pairs["model"])
    (pairs["out"] / "reference.scores").write_text("A resume reads the checkpoint's copy.")
    train(pairs)
    (got, files), (want, unbroken_files) = results(pairs["out"]), results(tmp_path / "unbroken")
    # A stop skips the validation before the first step.
    want[0] = {key: value for key, value in want[0].items() if not key.startswith("start_val_")}
    assert (got, files) == (want, unbroken_files)


def test_scores_left_by_another_run_are_not_taken(pairs):
    turnout("train", pairs | {"time_limit": 0.001}, status=75)
    make_model("qwen3_moe", pairs["model"], initializer_range=0.5)
    [step] = train(pairs | {"steps": 1, "batch": 16})
    assert step["chosen_reward"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("method", [{}, LOW_BIT])
def test_eval_gives_the_runs_figures_against_the_runs_reference(pairs, tmp_path, method):
    last = train(pairs | method | {"dpo.beta": 0.5})[-1]
    want = {key[4:]: value for key, value in last.items() if key.startswith("val_")}
    assert len(want) == 6
    for is_stored in (True, False):
        got = scored(pairs["out"], data=pairs["val_data"])
        assert {key: got[key] for key in want} == pytest.approx(want, abs=1e-6), is_stored
        (pairs["out"] / "reference.scores").unlink(missing_ok=True)
    alone = scored(pairs["model"], data=pairs["val_data"], quantize=method.get("quantize", "none"))
    assert alone["reward_margin"] == 0
    assert alone["likelihood_accuracy"] == metrics(pairs["out"])[0]["start_val_likelihood_accuracy"]
    if not method:
        make_model("qwen3_moe", pairs["model"], initializer_range=0.5)
        assert "DPO's reference" in refusal("eval", {"data": pairs["val_data"]}, pairs["out"])


def test_the_plan_has_room_for_both_chats_of_a_pair(pairs):
    def activations(**settings):
        plan = {"model": pairs["model"], "batch": 1} | settings
        return json.loads(turnout("plan", plan, "--json").stdout)["ranks"][0]["activations_bytes"]

    assert activations(seq_len=16, **{"dpo.beta": 0.1}) == activations(seq_len=32)


def test_what_dpo_cannot_do_is_refused(pairs, tmp_path):
    text = write_shard(tmp_path / "text.bin", range(200))
    only_text = {"data": text, "val_data": text}
    for changes, words in [
        ({"val_data": text}, "text.bin has none; DPO takes only pairs"),
        (only_text | {"dpo.beta": 0.1}, "dpo.beta is set, but data has no records with chosen"),
        ({"model": "tiny", "mtp.depth": 1, "dpo.beta": 0.1}, "leave out mtp.depth"),
        ({"max_len": 3}, "before its reply; remove such pairs, or raise max_len"),
    ]:
        assert words in refusal("train", pairs | changes)
    assert not pairs["out"].exists()
