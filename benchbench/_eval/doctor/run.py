"""A run of all of doctor's checks, which prints each finding as it comes."""

from collections.abc import Iterator
from itertools import chain

import torch

from benchbench._core.runtime.cpu import usable_cores
from benchbench._core.runtime.device import choose_device, how_to_get, tuned_for
from benchbench._core.text import counted, printable
from benchbench._eval.doctor.attacks import attack_checks
from benchbench._eval.doctor.checks import Check
from benchbench._eval.doctor.models import model_checks
from benchbench._eval.doctor.perturbations import perturbation_checks
from benchbench._eval.doctor.training import training_checks
from benchbench._eval.environment import describe_environment
from benchbench._eval.inference.device_check import is_cpu


def all_checks(device: torch.device) -> Iterator[Check]:
    """Return the checks in the order in which they run."""
    return chain(
        model_checks(device), perturbation_checks(device), attack_checks(device), training_checks(device)
    )


def run_doctor(device_name: str) -> bool:
    """Print the versions, the hardware and each check's finding. Return whether the device passed."""
    device = choose_device(device_name)
    environment = describe_environment(device)
    for facts in (environment.versions, environment.hardware):
        print(", ".join(f"{key} {value}" for key, value in facts.items()))
    if device_name == "auto" and is_cpu(device):
        print(f"\nNo GPU was found, so this checks the CPU. {how_to_get('cuda')}")
    print(f"\n{_line('Kind', 'Check', 'Result', 'Images/s', 'Detail')}", flush=True)
    bad = ran = skipped = 0
    with tuned_for(device, usable_cores()):
        for check in all_checks(device):
            finding = check.run()
            rate = "" if finding.rate is None else f"{finding.rate:,.0f}"
            print(_line(check.kind, check.name, finding.status, rate, finding.detail), flush=True)
            ran += finding.status != "skipped"
            skipped += finding.status == "skipped"
            bad += finding.is_bad
    print("\nThe rates come from a fraction of a second each, so they show only what is very slow.")
    passed = f"{counted(ran, 'check')} passed" + (f" ({skipped} skipped)" if skipped else "")
    if bad:
        print(f"{device} failed {bad} of {counted(ran, 'check')}. Please report that with this output.")
    elif is_cpu(device):
        print(f"{passed}. The device is the CPU, so it was only compared with itself.")
    else:
        print(f"{device} agrees with the CPU: {passed}.")
    return not bad


def _line(kind: str, name: str, status: str, rate: str, detail: str = "") -> str:
    return printable(f"{kind:<11} {name:<28} {status:<8} {rate:>9}  {detail}".rstrip())
