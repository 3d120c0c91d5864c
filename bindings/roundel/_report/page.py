"""Builds a self-contained HTML page. It is built as a tree, so all text is escaped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from roundel._report.words import printable

_STYLE = """
:root { color-scheme: light dark;
  --ink: #1d2430; --soft: #5b6675; --line: #dde2e8; --card: #f4f6f9 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ee; --soft: #a3adba; --line: #39414d; --card: #20262f }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 1000px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 24px 0 6px } p { margin: 4px 0 }
section { background: var(--card); border-left: 5px solid #d55e00; border-radius: 4px;
  padding: 12px 16px; margin: 10px 0 }
section h2 { margin: 0 } section.good { border-color: #009e73 }
.note, figcaption { color: var(--soft); font-size: 13px } figcaption { font-weight: 600 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
  gap: 8px 20px }
figure { margin: 4px 0 } svg { width: 100%; display: block } svg line { stroke: var(--line) }
svg text { font-size: 12px; fill: var(--soft) }
svg .name { font-family: monospace; text-anchor: end }
.key { display: inline-block; margin-right: 14px; font-size: 13px }
.key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px; border-radius: 2px }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: right; padding: 3px 8px; border-bottom: 1px solid var(--line);
  overflow-wrap: normal }
th:first-child, td:first-child { text-align: left }
"""


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    """Append an element. In an attribute's name `_` stands for `-`, and a final `_` is dropped."""
    named = {name.rstrip("_").replace("_", "-"): _attribute(v) for name, v in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = text and printable(text)
    return element


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


class Page:
    """An HTML page, to which each method appends."""

    def __init__(self, title: str) -> None:
        self._root = Element("html", lang="en")
        head = add(self._root, "head")
        add(head, "meta", charset="utf-8")
        add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        add(head, "title", title)
        add(head, "style").text = _STYLE
        self.body = add(self._root, "body")

    def card(self, title: str, evidence: str, advice: str, is_good: bool = False) -> None:
        """Append a finding. The first one is the verdict, and gets the main heading."""
        heading = "h1" if self.body.find("section") is None else "h2"
        section = add(self.body, "section", class_="good" if is_good else "bad")
        add(section, heading, title)
        add(section, "p", evidence)
        paragraph = add(section, "p")
        add(paragraph, "b", "What to do: ")
        for at, piece in enumerate(advice.split("`")):
            add(paragraph, "code" if at % 2 else "span", piece)

    def heading(self, text: str) -> None:
        add(self.body, "h2", text)

    def note(self, text: str) -> None:
        add(self.body, "p", text, class_="note")

    def legend(self, colours: dict[str, str]) -> None:
        line = add(self.body, "p")
        for name, colour in colours.items():
            swatch = add(add(line, "span", class_="key"), "i", style=f"background: {colour}")
            swatch.tail = printable(name)

    def plots(self) -> Element:
        return add(self.body, "div", class_="plots")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = add(add(self.body, "div", class_="wide"), "table")
        for tag, cells in [("th", headings), *(("td", row) for row in rows)]:
            line = add(table, "tr")
            for cell in cells:
                add(line, tag, cell)

    def html(self) -> str:
        return "<!DOCTYPE html>\n" + tostring(self._root, encoding="unicode", method="html")


@dataclass
class RenderedReport:
    """All that a report outputs."""

    page: Page
    data: dict[str, Any]  # to add to the JSON
    lines: list[str]  # for the terminal
    table: list[str] = field(default_factory=list)  # for standard output
