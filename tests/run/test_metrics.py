"""What a run logs: metrics.jsonl, TensorBoard's files and the trace."""

import json
import shutil

import pytest
from support import metrics, refusal, train, turnout
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_a_line_has_its_keys_in_order(settings):
    [line] = train(settings | {"steps": 1, "val_fraction": 0.1})
    assert " ".join(line) == (
        "step loss aux_loss z_loss grad_norm lr step_s tokens_per_s peak_rss_bytes dropped_routes "
        "recomputed_rows layer_dropped_routes layer_recomputed_rows worst_load dead_experts "
        "load_entropy moe_layers expert_load rank_params rank_bytes_sent val_loss"
    )


def test_a_log_with_the_spaces_of_earlier_releases_resumes_however_it_ends(settings):
    settings |= {"steps": 2, "val_fraction": 0.02}
    lines = train(settings)
    spaced = "".join(json.dumps(line) + "\n" for line in lines)
    validation = spaced.rindex(', "val_loss"')
    logs = [spaced[:end] for end in (validation, validation + 1, validation + 5, -4, -1)]
    logs += [spaced[:validation] + "}", spaced[:validation] + "}\n", spaced + '{"step": 3, "lo']
    for log in logs:
        (settings["out"] / "metrics.jsonl").write_text(log)
        assert not turnout("train", settings).stderr
        assert metrics(settings["out"]) == lines


def test_a_line_torn_before_its_validation_is_dropped_with_a_warning(settings):
    settings |= {"steps": 2}
    lines = train(settings)
    log = settings["out"] / "metrics.jsonl"
    log.write_text(log.read_text().rpartition(',"rank_bytes_sent"')[0])
    assert "lacks steps up to 2" in turnout("train", settings).stderr
    assert metrics(settings["out"]) == lines[:1]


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


def test_a_trace_replaces_only_a_trace(settings, tmp_path):
    trace = tmp_path / "trace.json"
    settings |= {"trace": trace, "optimizer.schedule": "constant"}
    for other in ("", "notes", '{"events": ["traceEvents"]}'):
        trace.write_text(other)
        assert "is not a trace" in refusal("train", settings)
    trace.write_text('{"traceEvents": [\n{"ph": "M", "name": "process_name", "pid": 0}\n]}\n')
    for steps in (1, 3):
        train(settings | {"steps": steps})
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events].count("update") == 2
