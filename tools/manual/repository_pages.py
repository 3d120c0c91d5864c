"""MkDocs hooks that add the files outside docs/ to the site.

The manual's links are written for the repository, so that they work in plain Markdown. These hooks
make a page of each file that such a link leaves docs/ for, and point the link at that page.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).parents[2]
_TOP_LEVEL_PAGES = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
_SOURCE_LINK = re.compile(r"\]\(\.\./([\w/]+\.(?:py|sh|cpp|hpp))\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the top-level pages, and a listing of each source file that a page links to."""
    for name, original in _TOP_LEVEL_PAGES.items():
        text = (_ROOT / original).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    pages = files.documentation_pages()
    for path in {path for page in pages for path in _SOURCE_LINK.findall(page.content_string)}:
        source = _ROOT / path
        listing = f"# {path}\n\n````{source.suffix[1:]}\n{source.read_text(encoding='utf-8')}````\n"
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"{path}.md", content=listing, inclusion=hidden))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the links that leave docs/ at the pages that on_files has added."""
    return _SOURCE_LINK.sub(r"](\1.md)", markdown).replace("../CONTRIBUTING", "CONTRIBUTING")
