"""Writes the files beside it: requests for a restaurant table, each with its booking as JSON.

The data is synthetic, and its phrases were written by a language model. No wording or name of
the test split is in the other two.
"""

import json
import random
import sys
from pathlib import Path

SYSTEM = "Reply in JSON: name, day, time (24-hour), guests."
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
WORDINGS = [
    "A table for {party} on {day} at {time}, please. The name is {name}.",
    "This is {name}. Can you seat {party} at {time} on {day}?",
    "{day}, {time}, {party}, under {name}.",
    "Hi, {name} here. Any room for {party} on {day}? We'd come at {time}.",
    "Please book {time} this {day} for {party}. Thanks, {name}",
    "Put {name} down for {day}: {party}, at {time}.",
    "Is {time} free on {day}? It's for {party}, and I'm {name}.",
    "My name is {name}, and I need a table on {day} for {party} at {time}.",
]
TEST_WORDINGS = [
    "Could you fit in {party} at {time} next {day}? Ask for {name}.",
    "{name} calling about {day}. Dinner for {party}, ideally at {time}.",
    "We'll arrive at {time} on {day}. Reserve for {party} in the name of {name}.",
]
NAMES = ["Adams", "Baker", "Chen", "Diaz", "Evans", "Fischer", "Garcia", "Haddad", "Ito", "Jones"]
NAMES += ["Kim", "Lopez", "Meyer", "Novak", "Patel", "Rossi", "Silva", "Turner", "Wang", "Young"]
TEST_NAMES = ["Ali", "Brown", "Costa", "Dubois", "Khan", "Larsen", "Nguyen", "Okafor", "Sato"]


def spoken_time(rng: random.Random, hour: int, minute: int) -> str:
    """`hour` is after noon, from 1 to 9."""
    in_words = {
        0: f"{NUMBERS[hour]} o'clock",
        15: f"quarter past {NUMBERS[hour]}",
        30: f"half past {NUMBERS[hour]}",
        45: f"quarter to {NUMBERS[hour + 1]}",
    }
    return rng.choice([in_words[minute], in_words[minute], f"{hour}:{minute:02} pm"])


def spoken_party(rng: random.Random, guests: int) -> str:
    return rng.choice(
        [
            f"{NUMBERS[guests]} people",
            f"me and {NUMBERS[guests - 1]} friends",
            f"{NUMBERS[guests - 2]} adults and two children",
        ]
    )


def record(rng: random.Random, wordings: list[str], names: list[str]) -> dict[str, str]:
    name, day, guests = rng.choice(names), rng.choice(DAYS), rng.randint(4, 9)
    hour, minute = rng.randint(5, 9), rng.choice([0, 15, 30, 45])
    request = rng.choice(wordings).format(
        name=name, day=day, time=spoken_time(rng, hour, minute), party=spoken_party(rng, guests)
    )
    booking = {"name": name, "day": day, "time": f"{hour + 12}:{minute:02}", "guests": guests}
    return {"system": SYSTEM, "prompt": request, "completion": json.dumps(booking)}


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent)
    rng = random.Random(0)
    for split, count, wordings, names in [
        ("train", 300, WORDINGS, NAMES),
        ("validation", 12, WORDINGS, NAMES),
        ("test", 50, TEST_WORDINGS, TEST_NAMES),
    ]:
        lines = [json.dumps(record(rng, wordings, names)) + "\n" for _ in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
