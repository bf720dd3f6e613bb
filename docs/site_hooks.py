"""MkDocs hooks that build the site from the same pages that people read in the repository.

The menu follows the headings and links of README.md. A file or folder outside docs/ that a page links to
gets a page of its own under `repository/`, so the site needs no address of the repository.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# Code is matched too, so that what looks like a link inside it is passed over.
_LINK = re.compile(r"(?s:(```+).*?\1)|`[^`\n]*`|\]\((?![a-z]+:)(?P<path>[^)#\s]+)")

_sources: dict[str, Path] = {}
"""For each page of the site, the file or folder that it shows."""


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"]["slugify"] = slugify(case="lower")  # the anchors that GitHub makes
    config.nav = [{"Home": "README.md"}, *_menu((DOCS / "README.md").read_text(encoding="utf-8"), "##")]


def _menu(text: str, level: str) -> list[Any]:
    """An entry for each link that begins a table's row, and then a section for each heading of this level."""
    before, *parts = re.split(rf"(?m)^{level} (.*)$", text)
    links = re.findall(r"(?m)^\| \[(.*?)\]\((.*?)\)", before)
    entries: list[Any] = [{title: _page_of((DOCS / path).resolve())} for title, path in links]
    sections = zip(parts[::2], (_menu(part, f"{level}#") for part in parts[1::2]), strict=True)
    return entries + [{heading: inner} for heading, inner in sections if inner]


def on_files(files: Files, config: MkDocsConfig) -> None:
    _sources.clear()
    _sources.update({file.src_uri: DOCS / file.src_uri for file in files.documentation_pages()})
    waiting = list(_sources.values())
    while waiting:
        source = waiting.pop()
        for link in _LINK.finditer(_markdown(source)):
            if not (target := _target(link, source)) or not target.exists():
                continue  # MkDocs reports a broken link
            if (name := _page_of(target)).startswith("repository/") and name not in _sources:
                _sources[name] = target
                waiting.append(target)
                page = File.generated(
                    config, name, content=_markdown(target), inclusion=InclusionLevel.NOT_IN_NAV
                )
                files.append(page)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def relinked(link: re.Match[str]) -> str:
        if not (target := _target(link, _sources[page.file.src_uri])):
            return link[0]
        return f"]({Path(os.path.relpath(_page_of(target), Path(page.file.src_uri).parent)).as_posix()}"

    return _LINK.sub(relinked, markdown)


def _target(link: re.Match[str], source: Path) -> Path | None:
    folder = source if source.is_dir() else source.parent
    return (folder / link["path"]).resolve() if link["path"] else None


def _page_of(path: Path) -> str:
    if path.is_relative_to(DOCS) and path.suffix != ".py":
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix().removesuffix(".md")
    # MkDocs would leave out a hidden folder, and take a README.md for its folder's page.
    return "repository/" + re.sub(r"(^|/)\.", r"\1dot-", name).replace("README", "readme") + ".md"


def _markdown(path: Path) -> str:
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():  # only code and configs, since a folder may also hold data and runs
        found = sorted(file.relative_to(path) for kind in ("*.py", "*.yaml") for file in path.rglob(kind))
        names = [file.as_posix() for file in found if "runs" not in file.parts]
        return title + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".md" else f"{title}``````{path.suffix[1:]}\n{text}\n``````\n"
