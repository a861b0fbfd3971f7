"""The page that `turnout report` writes."""

import html.parser
import json
import os
import shutil

import numpy as np
import pytest
from support import refusal, train, turnout, write_config


class Page(html.parser.HTMLParser):
    """A run's report, as its tags, the text that shows without JavaScript, and the charts' data."""

    def __init__(self, out, *others):
        super().__init__()
        turnout("report", {}, out, *others)
        file = out / ("comparison.html" if others else "report.html")
        self.source = file.read_text(encoding="utf-8")
        self.tags, self.text = [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.text += data
        elif self.tags[-1][1].get("id") == "chart-data":
            self.runs = json.loads(data)
            self.data = self.runs[0]

    def attributes_of(self, *names):
        return [attributes for tag, attributes in self.tags if tag in names]


def write_log(out, lines):
    timings = {"step_s": 1, "tokens_per_s": 100}
    (out / "metrics.jsonl").write_text("".join(json.dumps(line | timings) + "\n" for line in lines))


def test_the_page_holds_the_runs_figures_curves_loads_and_changes(settings):
    settings |= {"val_fraction": 0.1, "eval_every": 2, "optimizer.schedule": "constant"}
    train(settings | {"steps": 4})
    lines = train(settings)
    page = Page(settings["out"])
    assert "Steps8 of 8" in page.text
    assert f"Training loss{lines[0]['loss']:.4g} → {lines[-1]['loss']:.4g}" in page.text
    assert f"Validation loss{lines[1]['val_loss']:.4g} → {lines[-1]['val_loss']:.4g}" in page.text
    assert "After step 4, steps changed from 4 to 8." in page.text
    assert page.data["curves"] == {
        name: [[line["step"], line["step"], line[name]] for line in lines if name in line]
        for name in ("loss", "val_loss", "aux_loss", "tokens_per_s", "grad_norm", "lr")
    }

    counts = np.array([line["expert_load"] for line in lines])  # [steps, layers, experts]
    percents = 100 * counts / counts.mean(-1, keepdims=True)
    assert [layer["layer"] for layer in page.data["layers"]] == [0, 1]
    for layer, want in zip(page.data["layers"], percents.swapaxes(0, 1), strict=True):
        np.testing.assert_allclose([row[2] for row in layer["experts"]], want, atol=0.501)
        np.testing.assert_allclose([row[2] for row in layer["busiest"]], want.max(-1), atol=0.501)


def test_the_page_stands_alone_and_carries_its_librarys_licence(settings):
    train(settings | {"steps": 1})
    page = Page(settings["out"])
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert "sourceMappingURL" not in page.source
    [nonce] = {each["nonce"] for each in page.attributes_of("script", "style") if "id" not in each}
    [policy] = (each["content"] for each in page.attributes_of("meta") if "http-equiv" in each)
    assert policy.startswith(
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}';"
    )
    assert nonce not in Page(settings["out"]).source
    assert "Dan Vanderkam" in page.text
    assert "Permission is hereby granted" in page.text


def test_names_and_settings_stay_text(settings, tmp_path):
    train(settings)
    plain = Page(settings["out"])
    # The slash of a closing tag cannot be in a file's name, so it divides a path.
    parent, name = "<", b"script><!--<img src=\"x\" onerror='y'>&amp;{nonce}\xff"
    out = tmp_path / parent / os.fsdecode(name)
    out.parent.mkdir()
    data = shutil.copy(settings["data"], f"{out}.txt")
    train(settings | {"out": out, "data": data})
    page = Page(out)
    shown = name.decode(errors="replace")
    assert page.text.count(shown) == 4  # It is the title, the heading, the data and its setting.
    assert f"{parent}/{shown}.txt" in page.text
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in plain.tags]


def test_runs_are_compared_by_their_curves_and_the_settings_that_differ(settings, tmp_path):
    first, second = tmp_path / "slow", tmp_path / "<b>fast"
    logs = [
        train(settings | {"out": first, "optimizer.lr": 0.001}),
        train(settings | {"out": second, "optimizer.lr": 0.01, "steps": 3, "val_fraction": 0.1}),
    ]
    page = Page(first, second)
    for run, lines in zip(page.runs, logs, strict=True):
        assert run["curves"]["loss"] == [[each["step"]] * 2 + [each["loss"]] for each in lines]
        assert run["layers"] == []
    assert "slow<b>fast\nSteps8 of 83 of 3" in page.text
    assert f"Validation loss{logs[1][0]['val_loss']:.4g} → " in page.text
    assert not page.attributes_of("b")
    differing, shared = page.text.partition("That differ")[2].split("That all share")
    assert "optimizer.lr0.0010.01\n" in differing
    assert "optimizer.lr" not in shared
    assert "\nbatch4\n" in shared
    assert "\nbatch" not in differing

    namesake = shutil.copytree(first, tmp_path / "copy" / "slow")
    assert f"{first}{namesake}" in Page(first, namesake).text
    assert f"{tmp_path}: this is not a run's" in refusal("report", {}, first, tmp_path)


def test_preference_metrics_are_curves_that_start_at_step_0(settings):
    train(settings | {"steps": 1})
    names = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")
    values = {"": 0.25, "start_val_": 0.5, "val_": 0.75}
    logged = {prefix + name: value for name in names for prefix, value in values.items()}
    write_log(settings["out"], [{"step": 1, "loss": 1} | logged])
    page = Page(settings["out"])
    assert "Validation reward accuracy0.5 → 0.75" in page.text
    for name in names:
        assert page.data["curves"][name] == [[1, 1, 0.25]]
        assert page.data["curves"][f"val_{name}"] == [[0, 0, 0.5], [1, 1, 0.75]]


def test_a_dense_model_shows_no_expert_load(settings):
    write_config(settings["model"], mlp_only_layers=[0, 1])
    train(settings)
    page = Page(settings["out"])
    assert page.data["layers"] == []
    assert page.attributes_of("section") == [{"hidden": None}]


def test_idle_experts_are_counted_in_words(settings):
    train(settings | {"steps": 1})
    loads = {"moe_layers": [3, 4, 5], "expert_load": [[1, 2, 3], [3, 3, 0], [0, 6, 0]]}
    write_log(settings["out"], [{"step": 1, "loss": 1} | loads])
    text = Page(settings["out"]).text
    assert "Layer 3Latest: expert 2 has 1.5\N{MULTIPLICATION SIGN}; none is idle" in text
    assert "; 1 is idleLayer 5" in text
    assert "; 2 are idle" in text


def test_a_long_run_of_a_large_model_makes_a_small_page(settings):
    train(settings | {"steps": 1})
    lines = [{"step": step, "loss": step} for step in range(1, 5001)]
    counts = np.random.default_rng(0).integers(0, 1000, (61, 256)).tolist()
    for line in lines[::30]:
        line["expert_load"] = counts
    write_log(settings["out"], lines)
    page = Page(settings["out"])
    assert len(page.source) < 1_500_000
    first, last, mean = np.array(page.data["curves"]["loss"]).T
    assert 256 <= len(mean) <= 512
    assert [*first, 5001] == [1, *(last + 1)]
    assert mean == pytest.approx((first + last) / 2)
    for layer, want in zip(page.data["layers"], np.array(counts), strict=True):
        assert layer["experts"][-1][1] == lines[::30][-1]["step"]
        np.testing.assert_allclose(layer["experts"][-1][2], 100 * want / want.mean(), atol=0.501)


def test_a_line_being_written_is_left_out_and_a_damaged_one_is_refused(settings, tmp_path):
    train(settings)
    log = settings["out"] / "metrics.jsonl"
    log.write_text(log.read_text() + '{"step": 9, "lo')
    assert Page(settings["out"]).data["steps"] == 8
    log.write_text(log.read_text() + 'ss": "low"}\n')
    assert "metrics.jsonl:9" in refusal("report", {}, settings["out"])
    log.write_text("")
    assert "no step yet" in refusal("report", {}, settings["out"])
    assert "not a run's folder" in refusal("report", {}, tmp_path)
