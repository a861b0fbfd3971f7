"""The manual against the program and the tree."""

import re
import runpy

import pytest
from support import ROOT
from usage import options_of, setting_names, takes_settings, verbs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```.*?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code_in(text):
    """Each line of its blocks, and each piece between backticks."""
    lines = "".join(BLOCK.findall(text)).replace("\\\n", " ").splitlines()
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", text))
    return [line.partition(" # ")[0] for line in lines] + [s.replace("\n", " ") for s in spans]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def unknown_in_command(code):
    for verb, rest in re.findall(r"(?:^|\$ |env |-np \d+ )turnout ([a-z]+)\b(.*)", code):
        if verb not in verbs():
            yield f"turnout {verb}"
            continue
        names = ["key", *setting_names()] if takes_settings(verb) else []
        for flag in re.findall(r"(?<![\w-])--([\w.-]*\w)", rest):
            if flag not in options_of(verb) and flag.replace("-", "_") not in names:
                yield f"--{flag}"


def unknown_names(page):
    groups = "|".join({name.split(".")[0] for name in setting_names() if "." in name})
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for code in code_in(page.read_text()):
        yield from unknown_in_command(code)
        setting = re.fullmatch(rf"(?:--)?((?:{groups})\.[a-z]\w*)(?:[= ].*)?", code)
        if setting and setting[1] not in setting_names() and not code.endswith(".safetensors"):
            yield setting[1]
        if (target := re.match(r"make ([a-z][\w-]*)", code)) and target[1] not in targets:
            yield target[0]
        folders = "bench|examples|include|python|scripts|src|tests"
        for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./*-]*[\w*]", code):
            if not any(ROOT.glob(path)):
                yield path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_links_to_and_names_exists(page):
    assert [*broken_links(page), *unknown_names(page)] == []


def test_what_does_not_exist_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A title\n[a](#a-title) [b](#b) [c](c.md) `mesh.data=2` `mesh.tensor=2` `turnout fly`\n"
        "```sh\nmake test\nmake tea\nscripts/env turnout plan --seq-len 8 --ranks 2 --top_k 1\n"
        "python bench/absent.py\n```\n"
    )
    assert list(broken_links(page)) == ["#b", "c.md"]
    unknown = ["make tea", "--top_k", "bench/absent.py", "mesh.tensor", "turnout fly"]
    assert list(unknown_names(page)) == unknown


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(ROOT / "scripts" / "settings_page.py")
    page = script["PAGE"].read_text()
    assert page == script["fresh_page"](), "run scripts/env python scripts/settings_page.py"
    assert [name for name in setting_names() if f"| `{name}` |" not in page] == []
    assert [verb for verb in verbs() if f"| `turnout {verb}" not in page] == []
