"""No link is broken, whether in a Markdown file or in a message, comment or template."""

import re
from functools import cache
from urllib.parse import unquote

from tests.support.paths import REPOSITORY

FOLDERS = [".ci", ".github", "benchbench", "data_manifests", "docs", "leaderboard", "perf", "study", "tests"]
# Of reports/, only these are committed. The others are the runs of whoever has the clone.
REPORTS = ["reports/example", "reports/cifar10-study"]
TEXT = {"", ".jinja", ".json", ".md", ".py", ".sbatch", ".toml", ".yml"}


def text_files():
    files = [*REPOSITORY.glob("*.*")]
    for folder in FOLDERS + REPORTS:
        files += (REPOSITORY / folder).rglob("*")
    # What earlier releases wrote may not be edited.
    stored = REPOSITORY / "tests/stored"
    return [file for file in files if file.is_file() and file.suffix in TEXT and stored not in file.parents]


def without_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)


@cache
def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    found = []
    for heading in re.findall(r"^#+ (.+)", without_code_blocks(page.read_text(encoding="utf-8")), re.M):
        found.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {*found, *(f"{name}-{n}" for name in found for n in range(1, found.count(name)))}


def links(file):
    """Yield each link of a file, with the folder that it starts from."""
    text = file.read_text(encoding="utf-8", errors="replace")
    for link in re.findall(r"(?<![\w/])docs/[\w./-]*\.[a-z]+(?:#[\w-]+)?", text):
        yield REPOSITORY, link
    if file.suffix == ".md":
        for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', without_code_blocks(text)):
            if not re.match(r"\w+:", link):
                yield file.parent, f"{file.name}{link}" if link[0] == "#" else link


def is_broken(folder, link):
    path, _, anchor = link.partition("#")
    target = folder / unquote(path)
    return not target.exists() or bool(anchor and anchor not in anchors(target))


def test_no_link_is_broken():
    found = [(file, folder, link) for file in text_files() for folder, link in links(file)]
    assert len(found) > 100
    broken = {
        f"{file.relative_to(REPOSITORY)}: {link}" for file, folder, link in found if is_broken(folder, link)
    }
    assert not broken, "\n".join(sorted(broken))


def test_a_missing_page_or_heading_counts_as_broken():
    cases = ["README.md#limits", "README.md#absent", "absent.md"]
    assert [is_broken(REPOSITORY, link) for link in cases] == [False, True, True]
