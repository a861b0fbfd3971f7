"""Rewrite the tables of docs/settings.md from `turnout train --help`."""

import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
START = "<!-- scripts/settings_page.py writes what follows, from `turnout train --help`. -->\n"
END = "<!-- End of what it writes. -->\n"
HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"
SETTING = re.compile(r"  --(\S+)( \*)?(?: \[(.*)\])?\n +(.*)\n")


def table_of(section: str) -> str:
    title, entries = section.split(":\n", 1)
    if unread := SETTING.sub("", entries):
        raise ValueError(f"--help has lines that are not a setting: {unread}")
    rows = (
        f"| `{name}`{'†' if mark else ''} | {default} | {meaning} |\n"
        for name, mark, default, meaning in SETTING.findall(entries)
    )
    return f"\n### {title}\n\n{HEADER}{''.join(rows)}"


def fresh_page() -> str:
    shown = subprocess.check_output(["turnout", "train", "--help"], text=True)
    _, *sections = re.split(r"(?<=\n)\n", shown[shown.index("Settings, as") :])
    page = PAGE.read_text(encoding="utf-8")
    before, after = page[: page.index(START)], page[page.index(END) :]
    return f"{before}{START}{''.join(map(table_of, sections))}\n{after}"


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
