"""The base class of everything that is stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable pydantic model whose attribute docstrings go into the JSON Schema."""

    # Fields added by a later release of the same format are kept, not dropped.
    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True, allow_inf_nan=False)
