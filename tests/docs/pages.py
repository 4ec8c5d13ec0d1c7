"""The manual's code blocks, and a way to follow them as a reader would.

- A python or toml block whose first line is a comment with a file's name is added to that file.
- Every python block but a plug-in's also runs, in one namespace for the page.
- Each command of an sh block is checked, and runs unless it needs the network, a GPU or minutes.
"""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

from tests.support.paths import REPOSITORY

# commands.md is generated, and architecture.md has no example.
PAGES = ["README.md"] + [
    f"docs/{page.name}"
    for page in sorted(REPOSITORY.glob("docs/*.md"))
    if page.stem not in ("commands", "architecture")
]
_CANNOT_RUN = re.compile(r"^(pip|pytest|torchrun) | (demo|download|doctor|autoattack|--devices)\b")
_SHORT_TRAINING = ["--set=max_steps=2", "--set=batch_size=10", "--workers=0"]


def text_of(page):
    return (REPOSITORY / page).read_text(encoding="utf-8")


def blocks(page, language=r"\w+"):
    """Return the language and the text of each block."""
    return re.findall(rf"^```({language})\n(.*?)^```", text_of(page), re.S | re.M)


def commands(block):
    lines = re.split(r"\n| && ", block.replace("\\\n", ""))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def write_file(block):
    """Add the block to the file that its first line names, if it names one."""
    if named := re.match(r"# (\S+\.(?:py|toml))\n", block):
        Path(named[1]).parent.mkdir(exist_ok=True)
        with Path(named[1]).open("a", encoding="utf-8") as file:
            file.write(block)


def run_command(words, cli):
    if _CANNOT_RUN.search(" ".join(words)):
        return
    if words[0] == "cp":
        shutil.copy(*words[1:])
        return
    assert words[0] == "benchbench", words
    trains = words[1] == "train" and "--data" in words
    code, output, errors = cli(*words[1:], *(_SHORT_TRAINING if trains else ()))
    assert code == 0, f"{shlex.join(words)}\n{output}\n{errors}"


def follow(page, cli, **names):
    """Carry out a page's blocks in order, in the working folder, and return the variables that they set."""
    for language, block in blocks(page):
        write_file(block)
        if language == "toml":
            tomllib.loads(block)
        elif language == "python" and "@benchbench.register" not in block:
            exec(compile(block, page, "exec"), names)
        elif language == "sh":
            for words in commands(block):
                run_command(words, cli)
    return names
