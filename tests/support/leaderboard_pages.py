"""Markdown as a reader sees it, by way of a CommonMark parser."""

from dataclasses import dataclass
from itertools import takewhile

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@dataclass
class ShownTable:
    title: str
    rows: list[dict[str, str]]
    notes: str


def _text(node):
    return "".join(inner.content for inner in node.walk() if inner.type in ("text", "code_inline"))


def tables_in(page):
    tables = []
    for node in SyntaxTreeNode(_PARSER.parse(page)).children:
        if node.type == "table":
            header, *body = ([_text(cell) for cell in row] for part in node for row in part)
            after = takewhile(
                lambda item: item.type != "heading", node.siblings[node.siblings.index(node) + 1 :]
            )
            notes = " ".join(map(_text, after))
            rows = [dict(zip(header, cells, strict=True)) for cells in body]
            tables.append(ShownTable(_text(node.previous_sibling), rows, notes))
    return tables


def tags_in(page):
    return [node.type for node in SyntaxTreeNode(_PARSER.parse(page)).walk() if node.type != "text"]
