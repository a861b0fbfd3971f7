"""Prints chats, one a line, in which a character of a play answers the speech before.

Blank lines part the speeches, and each starts with a line such as "GREMIO:".
"""

import argparse
import json
import random
from itertools import pairwise
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("play", type=Path)
    parser.add_argument("--chats", type=int, default=150, help="how many to draw, at most")
    options = parser.parse_args()
    parts = options.play.read_text(encoding="utf-8").split("\n\n")
    speeches = [part.strip().partition(":\n") for part in parts]
    pairs = [pair for pair in pairwise(speeches) if all(0 < len(each[2]) < 400 for each in pair)]
    if not pairs:
        parser.error(f"{options.play} has no two speeches in a row")
    random.Random(0).shuffle(pairs)
    for (first, _, cue), (second, _, reply) in pairs[: options.chats]:
        messages = [
            {"role": "user", "content": f"Answer as {second}.\n{first}: {cue}"},
            {"role": "assistant", "content": reply},
        ]
        print(json.dumps({"messages": messages}))


if __name__ == "__main__":
    main()
