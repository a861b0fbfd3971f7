"""The manual against the program and the tree."""

import importlib
import inspect
import operator
import re
import runpy

import pytest
from support import ROOT
from turnout.torch import MoE
from turnout.torch._route import RouteOptions
from usage import options_of, setting_names, takes_settings, verbs

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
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


def messages_in_the_source():
    """The text of src/ and python/, with string literals that are split over lines joined."""
    files = [*(ROOT / "src").rglob("*.cpp"), *(ROOT / "python").rglob("*.py")]
    text = re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))
    return "\n".join(re.findall(r'"(?:[^"\\\n]|\\.)*"', text))


def documented_signatures(module):
    """The reference's names for that module, each with its parameters, or with ""."""
    section = (DOCS / "reference.md").read_text().split(f"\n## {module}\n")[1].split("\n## ")[0]
    lines = re.sub(r"\n +", " ", "".join(BLOCK.findall(section)))
    return dict(re.findall(r"^([\w.]+)(.*)", lines, re.MULTILINE))


def actual_signature(value):
    """As the reference writes it: without `self` and annotations."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    signature = inspect.signature(value)
    parameters = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(inspect.Signature(parameters)))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "tests" / "known_bugs.md"], ids=lambda page: page.name
)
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
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_user_pages_name_no_source_file():
    pages = [page for page in PAGES if page.parent != DOCS / "dev"]
    spans = [code for page in pages for code in code_in(page.read_text())]
    assert [code for code in spans if re.search(r"(?<![\w/])src/", code)] == []


def test_each_message_in_troubleshooting_is_in_the_source():
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    fragments = re.findall(r"`([^`]+)`", " ".join(cells))
    messages = messages_in_the_source()
    assert len(fragments) > 10
    assert [fragment for fragment in fragments if fragment not in messages] == []


@pytest.mark.parametrize("name", ["turnout", "turnout.torch", "turnout.hf"])
def test_the_reference_has_the_signature_of_each_public_name(name):
    module = importlib.import_module(name)
    public = list(module.__all__)
    if "MoE" in public:
        members = {member for member in vars(MoE) if not member.startswith("_")} - {"extra_repr"}
        public += [f"MoE.{member}" for member in members]
    documented = {key: text.replace('"', "'") for key, text in documented_signatures(name).items()}
    assert documented == {key: actual_signature(operator.attrgetter(key)(module)) for key in public}


def test_the_reference_names_each_routing_option():
    page = (DOCS / "reference.md").read_text()
    assert [name for name in RouteOptions.__annotations__ if f"`{name}`" not in page] == []


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(ROOT / "scripts" / "settings_page.py")
    page = script["PAGE"].read_text()
    assert page == script["fresh_page"](), "run scripts/env python scripts/settings_page.py"
    assert [name for name in setting_names() if f"| `{name}`" not in page] == []


def test_the_commands_page_has_every_command():
    page = (DOCS / "commands.md").read_text()
    assert [verb for verb in verbs() if f"| `turnout {verb}" not in page] == []
