"""The README's commands, and the installed C++ package."""

import json
import re
import subprocess
import sys

import pytest
import tomllib
from chats import make_chat_model
from support import ROOT

BOOKINGS = ROOT / "examples" / "bookings"


def test_the_example_builds_against_an_installed_turnout(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for arguments in (
        ["--install", ROOT / "build" / "release", "--prefix", prefix],
        ["-S", ROOT / "examples" / "cpp", "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    example = [build / "train_and_sample", ROOT / "LICENSE", tmp_path / "run", "2"]
    assert b"step 2: loss" in subprocess.check_output(example)
    assert b"Open MPI" in subprocess.check_output([prefix / "bin" / "turnout", "info"])


def test_the_demo_trains_and_prints_a_sample(tmp_path):
    dry_run = ["make", "--dry-run", "--old-file=all", "demo", "RUN=", f"DEMO={tmp_path / 'demo'}"]
    lines = subprocess.check_output(dry_run, cwd=ROOT, text=True).splitlines()
    train, generate = (line for line in lines if line.lstrip().startswith("turnout "))
    subprocess.run(train.replace("--steps 1200", "--steps 2"), shell=True, cwd=ROOT, check=True)
    assert len(subprocess.check_output(generate, shell=True, cwd=ROOT)) > 100


def test_plain_make_installs_the_data_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = {re.match(r"\w+", each)[0] for each in project["optional-dependencies"]["data"]}
    listed = set(re.findall(r"- (\w+)=", (ROOT / "environment-python.yml").read_text()))
    assert extra - listed == {"huggingface_hub"}  # transformers brings it.


def test_the_bookings_are_what_their_script_writes(tmp_path):
    subprocess.run([sys.executable, BOOKINGS / "generate.py", tmp_path], check=True)
    written, shipped = (
        {path.name: path.read_text() for path in folder.glob("*.jsonl")}
        for folder in (tmp_path, BOOKINGS)
    )
    assert written == shipped


@pytest.mark.lengthy
def test_the_readme_trains_and_scores_an_adapter(tmp_path):
    """A tiny model stands in for Granite, and takes two steps."""
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    train, score = re.findall(r"^scripts/env (turnout .*)", readme, re.MULTILINE)
    model = make_chat_model(tmp_path / "model")
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    train = re.sub(r"ibm-granite/\S+", str(model), train)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    both = f"{train} --steps 2 --threads 1 && {score} --tokens 2 --threads 1"
    said = subprocess.check_output(both, shell=True, cwd=tmp_path, text=True)
    assert "validating on validation.jsonl; leaving out test.jsonl" in said
    assert re.search(r"exact_match .* of 50\).*runs/bookings/adapter", said)
