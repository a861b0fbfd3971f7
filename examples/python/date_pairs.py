"""Prints preference pairs that prefer dates with the day first: date_pairs.py > dates.jsonl"""

import datetime
import itertools
import json
import random

dates = [
    datetime.date(year, month, day)
    for year in range(1950, 2030)
    for month, day in itertools.permutations(range(1, 13), 2)
]
for date in random.Random(0).sample(dates, 200):
    pair = {
        "system": "Be brief.",
        "prompt": f"Write {date:%B} {date.day}, {date.year} in digits.",
        "chosen": f"{date:%d/%m/%Y}",
        "rejected": f"{date:%m/%d/%Y}",
    }
    print(json.dumps(pair))
