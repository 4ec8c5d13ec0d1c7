"""The choice of the output to score, where a model has several."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of

_LOGITS = "logits"


def choose_output(holds_floats: Mapping[str, bool], wanted: str | None, model: object) -> str:
    """Return the name of the output that --output gives, else of the logits, else of the only floats."""
    names = list(holds_floats)
    floats = [name for name in names if holds_floats[name]]
    if wanted is None:
        likely = [_LOGITS] if _LOGITS in floats else floats
    elif wanted not in names and wanted.isdecimal():
        likely = names[int(wanted) :][:1]
    else:
        likely = [wanted]
    if len(likely) == 1 and likely[0] in floats:
        return likely[0]
    if not floats:
        raise BenchbenchError(f"{model} returns no tensor of floats. Make it return its logits.")
    problem = "several outputs" if wanted is None else f"no output of floats called {wanted}"
    raise BenchbenchError(
        f"{model} has {problem}. Choose the class scores among {some_of(floats, 8)} with --output."
    )


def chosen_output(output: object, wanted: str | None, model: str) -> Tensor:
    """Return the tensor to score of what a network returned: a tensor, a tuple, a mapping or an object."""
    if isinstance(output, Tensor):
        if wanted not in (None, "0", _LOGITS):
            raise BenchbenchError(f"{model} has only one output. Leave --output out.")
        return output
    parts = _by_name(output)
    holds_floats = {
        name: isinstance(part, Tensor) and part.is_floating_point() for name, part in parts.items()
    }
    found = parts[choose_output(holds_floats, wanted, model)]
    assert isinstance(found, Tensor)
    return found


def _by_name(output: object) -> dict[str, object]:
    if isinstance(output, Mapping):
        return {str(name): part for name, part in output.items()}
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    names = (
        [item.name for item in fields(output)] if is_dataclass(output) else getattr(output, "__dict__", ())
    )
    return {name: getattr(output, name, None) for name in (*names, _LOGITS)}
