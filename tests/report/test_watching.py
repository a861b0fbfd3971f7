"""TensorBoard's files, and the report."""

import base64
import html.parser
import shutil

import numpy as np
import pytest
from support import metrics, refusal, train, turnout
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_tensorboard_reads_each_step_once_after_going_back(settings):
    settings |= {
        "val_fraction": 0.1,
        "eval_every": 2,
        "save_every": 2,
        "optimizer.schedule": "constant",
    }
    train(settings | {"steps": 4})
    shutil.rmtree(settings["out"] / "checkpoints" / "step-00000004")
    lines = train(settings | {"steps": 5, "optimizer.lr": 0.001})
    events = EventAccumulator(str(settings["out"] / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "lr", "tokens_per_s"):
        want = [
            (line["step"], pytest.approx(line[name], rel=1e-6)) for line in lines if name in line
        ]
        assert [(event.step, event.value) for event in events.Scalars(name)] == want


def test_the_report_stands_alone_shows_the_loads_and_keeps_names_as_text(tmp_path, settings):
    name = "<script>alert(1)<img src=\"x\" onerror='y'>&amp;"
    settings |= {
        "out": tmp_path / name,
        "data": shutil.copy(settings["data"], tmp_path / f"{name}.txt"),
    }
    train(settings)
    lines = metrics(settings["out"])
    with (settings["out"] / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    turnout("report", {}, settings["out"])
    page = Page(settings["out"] / "report.html")
    assert page.text.count(name) == 4
    assert f"{lines[0]['loss']:.4g} → {lines[-1]['loss']:.4g}" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "iframe"}
    images = {attributes["alt"]: attributes["src"] for tag, attributes in page.tags if tag == "img"}
    assert all(source.startswith("data:image/bmp;base64,") for source in images.values())

    shades = np.frombuffer(
        base64.b64decode(images["Layer 1"].partition(",")[2])[-8 * 5 :], np.uint8
    ).reshape(5, 8)[::-1]
    counts = np.array([line["expert_load"][1] for line in lines]).T
    assert (
        np.abs(shades - 127.5 * (1 + np.log2((counts / counts.mean(0)).clip(1 / 8, 8)) / 3)).max()
        <= 0.51
    )

    with (settings["out"] / "metrics.jsonl").open("a") as log:
        log.write('ss": "low"}\n')
    assert "metrics.jsonl:9" in refusal("report", {}, settings["out"])
    assert "not a run's folder" in refusal("report", {}, tmp_path)
