"""Draws the README's picture, from its fine-tune and the replies before and after it.

It needs matplotlib. After the README's `turnout train`, with MODEL as its base:

    ASK="--prompts examples/bookings/test.jsonl --temperature 0 --tokens 100"
    turnout generate $MODEL $ASK > before.jsonl
    turnout generate runs/bookings $ASK > after.jsonl
    python scripts/bookings_picture.py runs/bookings before.jsonl after.jsonl docs/bookings.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

BLUE, ORANGE, GREY = "#2166ac", "#d0550a", "#a6adb4"


def records(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_exact(line: Any) -> bool:
    return bool(line["reply"].strip() == line["reference"])


def has_the_values(line: Any) -> bool:
    """Forgives other keys, quoted numbers, layout and any text around the JSON."""
    reply = line["reply"]
    try:
        booking = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    except ValueError:
        return False
    wanted = json.loads(line["reference"]).values()
    return set(map(str, wanted)) <= set(map(str, booking.values()))


def draw_loss(axes: Any, steps: list[Any]) -> None:
    validated = {0: steps[0]["start_val_loss"]}
    validated |= {step["step"]: step["val_loss"] for step in steps if "val_loss" in step}
    trained = {step["step"]: step["loss"] for step in steps}
    axes.plot(list(trained), list(trained.values()), color=BLUE, label="Training")
    axes.plot(list(validated), list(validated.values()), "o-", color=ORANGE, label="Validation")
    axes.set(title="Loss, in nats per token", xlabel="Step")
    axes.legend(frameon=False)


def draw_scores(axes: Any, before: list[Any], after: list[Any]) -> None:
    sides = [("Before", before, -0.2, GREY), ("After", after, 0.2, BLUE)]
    for name, lines, shift, colour in sides:
        counts = [sum(map(is_right, lines)) for is_right in (has_the_values, is_exact)]
        bars = axes.barh([shift, 1 + shift], counts, 0.38, color=colour)
        axes.bar_label(bars, [f"{name}: {count}" for count in counts], padding=4)
    axes.set_yticks([0, 1], ["All four values,\nin any JSON", "Exact match"])
    axes.set(title=f"Right replies to {len(after)} unseen requests", xlim=(0, 1.2 * len(after)))
    axes.set_xticks(range(0, len(after) + 1, 10))
    axes.invert_yaxis()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("run", "before", "after", "picture"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "turnout"})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 2.5), layout="constrained")
    draw_loss(left, records(options.run / "metrics.jsonl"))
    draw_scores(right, records(options.before), records(options.after))
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
