"""Put generated tables into the docs, where each figure stands once."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "speed.md"


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(page, name, text):
    """Replace what lies between ``<!-- name -->`` and ``<!-- /name -->``, if the page has them."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    content, found = pattern.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page.read_text())
    if found:
        page.write_text(content)
