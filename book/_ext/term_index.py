"""The ``term-index`` directive: where the chapters define each term, and where they use it again.

A chapter defines a term by setting it in bold within a sentence.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

EVERYDAY = re.compile(
    "coverage|divergence|efficiency|evidence|family|gain|gate|kernel|likelihood|loss|model"
    "|posterior|predictive|prior|reset|residual|risk|score|weight"
)
"""These are used everywhere, or in other senses too, so only their definitions are listed."""


class Section(NamedTuple):
    docname: str
    anchor: str
    number: str
    prose: str
    terms: set[str]


class Placeholder(nodes.General, nodes.Element):
    pass


class TermIndex(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return [Placeholder()]


def plain(node: nodes.Node) -> str:
    return " ".join(node.astext().split())


def defined_in(section: nodes.section) -> Iterator[str]:
    for bold in section.findall(nodes.strong):
        if re.fullmatch(r"[^ .,:?]+( [^ .,:?]+){0,3}", plain(bold)):  # Not a sentence's opening.
            yield plain(bold)


def sections(app: Sphinx) -> Iterator[Section]:
    """Each chapter's opening and sections, but for those at its end that repeat the others."""
    for docname in sorted(app.env.toc_secnumbers, key=lambda name: name.rpartition("/")[2]):
        chapter = app.env.get_doctree(docname).next_node(nodes.section)
        numbers = app.env.toc_secnumbers[docname]
        parts = [child for child in chapter if isinstance(child, nodes.section)]
        chapter.children = chapter.children[: chapter.index(parts[0])]  # Its opening, on a copy.
        for section in (chapter, *parts):
            if plain(section[0]) in ("Summary", "Exercises", "Further reading"):
                continue
            anchor = section["ids"][0]
            number = ".".join(map(str, numbers.get(f"#{anchor}", numbers[""])))
            prose = " ".join(map(plain, section.findall(nodes.paragraph)))
            yield Section(docname, anchor, number, prose, set(defined_in(section)))


def places(term: str, every: list[Section]) -> list[tuple[Section, bool]]:
    """The sections that define a term, and the first that uses it in each later chapter."""
    homes = [s for s in every if term.lower() in map(str.lower, s.terms)]
    short = re.findall(rf"{re.escape(term)} \(([A-Z]+)\)", homes[0].prose)
    names = "|".join([f"(?i:{re.escape(term)})", *short])
    pattern = re.compile(rf"(?<![\w-])({names})s?(?![\w-])")
    uses = defaultdict(list)
    for section in every[every.index(homes[0]) :]:
        if pattern.search(section.prose) and all(section.docname != s.docname for s in homes):
            uses[section.docname].append(section)
    found = homes + [own[0] for own in uses.values() if not EVERYDAY.fullmatch(term)]
    return [(section, section in homes) for section in sorted(found, key=every.index)]


def fill(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    for placeholder in list(doctree.findall(Placeholder)):
        every, spellings, blocks = list(sections(app)), {}, []
        prose = " ".join(section.prose for section in every)
        for term in (term for section in every for term in section.terms):
            # A term that opened a sentence loses its capital, unless it is a name.
            plainer = term[0].lower() + term[1:]
            spellings[term.lower()] = plainer if f" {plainer}" in prose else term
        for letter, keys in groupby(sorted(spellings), key=lambda key: key[0]):
            lines = nodes.bullet_list(classes=["term-index"])
            for term in map(spellings.get, keys):
                line = nodes.paragraph(text=term)
                for section, is_home in places(term, every):
                    address = app.builder.get_relative_uri(docname, section.docname)
                    label = (nodes.strong if is_home else nodes.inline)(text=section.number)
                    link = nodes.reference("", "", label, refuri=f"{address}#{section.anchor}")
                    line += [nodes.Text(", "), link]
                lines += nodes.list_item("", line)
            blocks += [nodes.rubric(text=letter.upper() if letter.isascii() else letter), lines]
        placeholder.replace_self(blocks)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("term-index", TermIndex)
    app.connect("doctree-resolved", fill)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
