"""The README and the docs: their examples print what they quote, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from helpers import pages_with_examples, run_examples
from llama_server import running

import decodekit as dk
import decodekit_widgets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """Each block's code, and the output that is quoted under it."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.S | re.M)


def not_printed(blocks, printed):
    """Quoted lines that were not printed. "…" is a gap; a last decimal depends on the CPU."""

    def plain(text):
        return " ".join(re.sub(r"(\.\d+)\d\b", r"\1", text).split())

    parts = [part for _, quoted in blocks for part in re.split("[\n…]", quoted)]
    return [part for part in parts if plain(part) not in plain(printed)]


@pytest.mark.parametrize("page", pages_with_examples(PAGES))
def test_the_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page)
    assert not_printed(blocks(page, "python"), capsys.readouterr().out) == []


@pytest.mark.download
def test_the_examples_that_need_a_server_find_its_penalty(capsys):
    pytest.importorskip("httpx2")
    page, readme = ROOT / "docs/my-server-differs.md", ROOT / "README.md"
    with running("--repeat-penalty", "1.3") as url:
        served = [block for block in blocks(readme, "py") if "url" in block[0]]
        for examples in ([blocks(page, "python")[0], *blocks(page, "py")], served):
            names = {}
            for code, _ in examples:
                exec(code.replace("http://127.0.0.1:8080", url), names)
            assert names["comparison"].cause == "settings"
            assert not_printed(examples, capsys.readouterr().out) == []


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_page_and_notebook_is_in_the_readme_and_every_public_name_in_the_api_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    files = [*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")]
    assert [file.name for file in files if file.relative_to(ROOT).as_posix() not in readme] == []
    api = (ROOT / "docs/reference/api.md").read_text("utf-8")
    names = [*dk.__all__, *decodekit_widgets.__all__]
    assert [name for name in names if not re.search(rf"`(dk\.)?{name}\b", api)] == []
