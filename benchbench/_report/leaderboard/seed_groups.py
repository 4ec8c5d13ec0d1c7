"""The reader of seed-groups.toml, which says which models differ only in their training seed."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from benchbench._core.text import composed
from benchbench._core.user_files import read_toml, validated
from benchbench._results.files import check_format

SEED_GROUPS_FILE = "seed-groups.toml"
SEED_GROUPS_FORMAT: Final = 1

_Text = Annotated[str, Field(min_length=1, max_length=1000)]


class _Written(BaseModel):
    """The file's content: a pattern of model names for each group's name."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    format: Literal[1]
    groups: dict[_Text, _Text]


@dataclass(frozen=True)
class SeedGroup:
    """The models whose names match one pattern."""

    name: str
    pattern: str
    file: Path
    """The file's path, which is used in messages only and never appears on the page."""

    def matches(self, model_name: str) -> bool:
        """Return whether a model of this name is a member. Letter case is ignored."""
        return fnmatchcase(composed(model_name).casefold(), composed(self.pattern).casefold())


def read_seed_groups(file: Path) -> list[SeedGroup]:
    """Read and validate one file of groups."""
    content = read_toml(file, "file of seed groups")
    check_format(file, content.get("format"), SEED_GROUPS_FORMAT)
    written = validated(_Written, content, str(file))
    return [SeedGroup(name, pattern, file) for name, pattern in written.groups.items()]
