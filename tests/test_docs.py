"""The README and the manual stay true."""

import re
from pathlib import Path

import pytest

import optgrad as og

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of code, and the block of output that may follow it.
EXAMPLE = re.compile(r"```python\n((?:(?!```).)*)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[+-]?\d+)?")


def assert_reads_alike(actual, shown):
    """The words are the same, and the numbers differ by no more than rounding can make them."""
    assert NUMBER.sub("#", actual).split() == NUMBER.sub("#", shown).split(), actual
    numbers = [[float(x) for x in NUMBER.findall(text)] for text in (actual, shown)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.05), actual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_links_lead_somewhere_and_the_code_prints_what_is_shown(
    page, tmp_path, monkeypatch, capsys
):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "page"}
    for target in re.findall(r"\]\(([\w./-]+\.(?:md|png|py))[#)]", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    for code, shown in EXAMPLE.findall(text):
        exec(code, names)
        printed = capsys.readouterr().out
        if shown:
            assert_reads_alike(printed, shown)


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    public = [
        f"{module.__name__}.{name}"
        for module in (og, og.tasks, og.testing)
        for name in module.__all__
        if callable(getattr(module, name))
    ]
    assert sorted(listed) == sorted(public)
