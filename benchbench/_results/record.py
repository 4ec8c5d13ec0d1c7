"""The base of everything stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Fields added by a later release of the same format are kept, not dropped.
    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True, allow_inf_nan=False)
