"""Every Python block in the README and the manual runs, and every relative link leads somewhere."""

import ast
import inspect
import itertools
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import purepen

ROOT = Path(__file__).parents[2]
PAGES = {name: ROOT / name for name in ("README.md", "CHANGELOG.md", "bench/README.md", "examples/README.md")}
PAGES |= {path.name: path for path in sorted(ROOT.glob("docs/*.md"))}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def table(page, header):
    """The rows of the table whose first column has that header, which is the first row."""
    text = PAGES[page].read_text("utf-8")
    lines = text[text.index(f"| {header} |") :].split("\n\n")[0].splitlines()
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines if "---" not in line]


@pytest.mark.usefixtures("explicit_devices")
@pytest.mark.parametrize("page", [name for name in PAGES if blocks(name) or name == "README.md"])
def test_examples_run(page):
    assert blocks(page)
    namespace, lacking = {"__name__": "__main__"}, set()
    for block in blocks(page):
        absent = {name for name in ("keras", "opacus") if name in block and not find_spec(name)}
        lacking |= absent
        if not absent:
            exec(compile(block, page, "exec"), namespace)
    if lacking:
        pytest.skip(f"the other examples ran, but {' and '.join(sorted(lacking))} is not installed")


def test_the_default_call_is_shown_as_it_is():
    (shown,) = blocks("contributing.md", "python source")
    lines = {line.strip() for line in (ROOT / "purepen/_torch/call.py").read_text("utf-8").splitlines()}
    assert lines >= {line.strip() for line in shown.splitlines()}


def test_links_lead_somewhere():
    targets = [
        path.parent / link
        for path in PAGES.values()
        for link in re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8"))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []


def anchors(path):
    """Those that GitHub makes of a page's headings."""
    prose = re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.+)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_a_heading():
    links = [
        (path, page, anchor)
        for path in PAGES.values()
        for page, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", path.read_text("utf-8"))
    ]
    assert links
    broken = [
        f"{path.name}: {page}#{anchor}"
        for path, page, anchor in links
        if anchor not in anchors(path.parent / (page or path.name))
    ]
    assert broken == []


def test_the_reference_lists_every_option_with_its_default():
    tables = re.findall(r"^\| option \|.*?\n\n", PAGES["reference.md"].read_text("utf-8"), re.M | re.S)
    rows = re.findall(r"^\| (`\w+`(?:, `\w+`)?) \| (`.+?`) \|", "".join(tables), re.M)
    documented = {
        name.strip("`"): ast.literal_eval(default.strip("`"))
        for names, defaults in rows
        for name, default in zip(names.split(", "), itertools.cycle(defaults.split(", ")))
    }
    parameters = {
        **inspect.signature(purepen.penalty).parameters,
        **inspect.signature(purepen.path_length).parameters,
    }
    assert documented == {name: p.default for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY}
