"""Every Python block in the README and the manual runs, and every relative link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.mark.usefixtures("explicit_devices")
@pytest.mark.parametrize("page", [name for name in PAGES if blocks(name) or name == "README.md"])
def test_examples_run(page):
    assert blocks(page)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page, "exec"), namespace)


def test_links_lead_somewhere():
    targets = [
        path.parent / link
        for path in PAGES.values()
        for link in re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8"))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []
