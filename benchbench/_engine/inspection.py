"""Looking at a model as a run would, without running a benchmark."""

from benchbench._data.pixels import refusing_truncated_images
from benchbench._engine.device import choose_device
from benchbench._engine.plan import Data
from benchbench._engine.prepare import prepare
from benchbench._models.load import Model, build_model
from benchbench._models.zero_shot import ZeroShot
from benchbench._options import Options
from benchbench._results.model_info import Inspection


def inspect_model(model: Model, data: Data, options: Options) -> Inspection:
    built = build_model(model, options.model)
    with refusing_truncated_images():
        prepared = prepare(built, data, choose_device(options.run.device), options)
    return Inspection(
        name=prepared.name,
        outputs=None if isinstance(built.network, ZeroShot) else prepared.probe.width,
        **prepared.info.model_dump(),
    )
