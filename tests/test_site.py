"""The manual as a site."""

import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads = set(), set(), set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        values = dict(attributes)
        self.ids.add(values.get("id"))
        if address := values.get("href") or values.get("src"):
            (self.links if tag == "a" else self.loads).add(address)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    done = build(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def pages(site):
    return {path: Page(path) for path in site.rglob("index.html")}


def test_every_link_and_anchor_of_the_built_site_exists(pages):
    assert len(pages) > len(list(ROOT.glob("docs/**/*.md")))
    for path, page in pages.items():
        for address in map(urlsplit, page.links | page.loads):
            if not address.scheme:
                target = (path.parent / unquote(address.path)).resolve()
                target = target / "index.html" if target.is_dir() else target
                assert target.is_file(), (path, address.path)
                assert not address.fragment or unquote(address.fragment) in pages[target].ids, (path, address)


def test_the_site_loads_nothing_from_another_host(site, pages):
    loads = {address for page in pages.values() for address in page.loads}
    assert any(address.endswith(".css") for address in loads)
    assert [address for address in loads if urlsplit(address).netloc] == []
    for sheet in site.rglob("*.css"):
        assert not re.search(r"""(url\(|@import)\s*["']?(https?:)?//""", sheet.read_text()), sheet


def test_a_file_outside_docs_is_shown_on_the_site(site):
    assert 'href="repository/CHANGELOG/"' in (site / "index.html").read_text()
    assert "HuggingFaceTB" in (site / "repository/examples/quickstart.yaml/index.html").read_text()


def test_no_list_or_table_is_left_as_plain_text(pages):
    """GitHub needs no blank line before one, but MkDocs does."""
    for path in pages:
        for paragraph in re.findall(r"(?s)<p>(.*?)</p>", path.read_text()):
            assert not re.search(r"(?m)^\s*(- |\|---|```)", paragraph), (path, paragraph)


def test_broken_links_and_a_page_that_the_front_page_lacks_fail_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("mkdocs.yml", "docs/site_hooks.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "NOTES.md").write_text("# Notes\n")
    (tmp_path / "docs/forgotten.md").write_text("# Forgotten\n")
    (tmp_path / "docs/README.md").write_text("# Manual\n\n[a](../gone.py), [b](../NOTES.md#nowhere)\n")
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0
    assert all(name in done.stderr for name in ("gone.py", "#nowhere", "forgotten.md"))
