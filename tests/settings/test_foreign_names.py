"""The answers to TRL's, transformers', PEFT's and axolotl's names."""

import dataclasses
import re

import pytest
import turnout
from support import ROOT, refusal
from usage import setting_names

VERDICTS = {
    "always on": "leave it out, since that is always on",
    "none": "leave it out, since turnout has no such choice",
}
# Fields that a user of turnout has no reason to reach for. The nearest word will do for them.
RARE = re.compile(
    r"log_.*|include_.*|trackio_.*|use_cache|torch_empty_cache_steps|disable_tqdm|debug|label_names"
    r"|prediction_loss_only|eval_(do_concat_batches|use_gather_object|accumulation_steps)"
    r"|batch_eval_metrics|save_on_each_node|ignore_(data_skip|bias_buffers)|restore_callback_.*"
    r"|skip_memory_metrics|model_init_kwargs"
)


def manual_rows():
    """Each is its names, our setting or a key of VERDICTS, and a note."""
    section = (ROOT / "docs/migrating.md").read_text().split("\n## Names in TRL")[1]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|(.*)\|$", section.split("\n## ")[0], re.MULTILINE)
    return [
        (re.findall("`(.*?)`", names), ours.strip("`"), note.strip()) for names, ours, note in rows
    ]


def source_rows():
    text = (ROOT / "src/settings/foreign_names.cpp").read_text()
    table = re.sub(r'"\s*\n\s*"', "", text.split("kForeignNames[] = {")[1].split("\n};")[0])
    table = table.replace("kAlways", '"always on"').replace("kAbsent", '"none"')
    rows = re.findall(r'\{"(.*?)",\s*"(.*?)"(?:,\s*"(.*?)")?\}', table)
    assert len(rows) == table.count('{"')
    return [(names.split(), ours, note) for names, ours, note in rows]


def answer_to(**settings):
    with pytest.raises(turnout.InputError) as refused:
        turnout.train(**settings)
    return str(refused.value)


def test_the_manual_has_the_programs_table():
    assert manual_rows() == source_rows()


def test_each_name_gets_the_answer_of_its_row():
    rows = manual_rows()
    assert len(rows) > 50
    for names, ours, note in rows:
        want = VERDICTS.get(ours, f"use '{ours}'") + (f". {note}" if note else "")
        for name in (name.replace("*", "more") for name in names):
            assert answer_to(**{name: 1}) == f"unknown setting '{name}'; {want}".replace("`", "'")


def test_each_setting_and_value_that_an_answer_names_exists():
    for _, ours, note in manual_rows():
        assert ours in [*VERDICTS, *setting_names()]
        for name, _, value in (each.partition("=") for each in re.findall("`(.*?)`", note)):
            assert name in setting_names()
            # Values are read in the order of their names, so this is the only one that is wrong.
            assert not value or answer_to(**{name: value}, val_fraction=9).startswith(
                "val_fraction"
            )


@pytest.mark.lengthy
def test_trls_fields_are_ours_or_answered():
    trl = pytest.importorskip("trl")
    configs = (trl.SFTConfig, trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments)
    names = {field.name for config in configs for field in dataclasses.fields(config)}
    usual = [name for name in names - set(setting_names()) if not RARE.fullmatch(name)]
    assert len(usual) > 100
    assert [name for name in usual if not re.search("; (use|leave) ", answer_to(**{name: 1}))] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--warmup-steps 10", "'warmup_steps'; use 'optimizer.warmup'. It is a number of steps"),
        ("--gradient_checkpointing", "use 'remat.layers'"),
        ("--lora_target_modules q_proj v_proj", "use 'lora.targets'"),
        ("--lora.r=8", "use 'lora.rank'"),
        ("--optimizer.beta=0.9", "did you mean 'optimizer.beta1'?"),
        (
            "--bf16 --packing --lora_r 8 --use_dora --zebra",
            "There is no fp16. Others are not settings either. Nearest settings: 'lora.rank' for "
            "lora_r. Always on: packing. No such choice: use_dora. Unknown: zebra.",
        ),
    ],
)
def test_flags_are_answered(settings, words, message):
    assert message in refusal("train", settings, *words.split())
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nlora_r = 8", "run.toml:2: unknown setting 'lora_r'; use 'lora.rank'"),
        ("[[datasets]]\npath = 'a'", "use 'data'"),
        ("[training]\nmax_steps = 9", "use 'steps'"),
        ("[fsdp_config]\noffload_params = true", "use 'mesh.fsdp'"),
        ("lora_modules_to_save = []", "use 'lora.new_tokens'"),
    ],
)
def test_run_files_are_answered(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    assert message in refusal("train", {}, tmp_path / "run.toml")


def test_a_yaml_run_file_is_answered_key_by_key(tmp_path):
    file = tmp_path / "qlora.yml"
    file.write_text(
        "base_model: a/b\n# lora_r: 8\ndatasets:\n  - path: c\n    type: alpaca\nseed: 1\n\n"
        "sample_packing: true\nflash_attention: true\nstrict: false\n"
    )
    said = refusal("train", {}, file)
    assert "qlora.yml: a run file is TOML, not YAML" in said
    assert said.endswith(
        "Nearest settings: 'model' for base_model, 'data' for datasets. Always on: sample_packing. "
        "No such choice: flash_attention. Unknown: strict."
    )
    assert refusal("eval", {}, file) == said
    with pytest.raises(turnout.InputError, match="'model' for base_model"):
        turnout.train(file)


def test_yaml_in_a_list_of_data_is_still_data(settings, tmp_path):
    del settings["data"]
    said = refusal("train", settings, "--data", ROOT / "LICENSE", tmp_path / "absent.yaml")
    assert "no file is found" in said
