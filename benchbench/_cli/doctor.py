"""`benchbench doctor` holds a device to the CPU, and prints what a bug report needs."""

from typing import Annotated

from benchbench._options import RUNNING, RunOptions, flags


def doctor_command(*, options: Annotated[RunOptions | None, flags("device", group=RUNNING)] = None) -> int:
    """Check that a device computes models, corruptions, attacks and training steps as the CPU does.

    It needs no data and no download, takes about a minute, and exits 1 if a check fails.
    """
    from benchbench._eval.doctor import run_doctor

    return 0 if run_doctor((options or RunOptions()).device) else 1
