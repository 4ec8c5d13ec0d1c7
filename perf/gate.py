"""How soon the gate decides, and how often it is wrong, in simulations from real predictions.

python -m perf.gate --data TEST_DATA [--trials 300]
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tests.support.gate_simulation import (
    failing_images,
    resnet18,
    simulate,
    swapped_by_image,
    with_changes,
    with_mce_loss,
)
from tests.support.simulation import real_errors

SMALL = {"images": 100, "passes": 7500}
COLUMNS = [("fail", True), ("pass", True), ("fail", False), ("pass", False), ("tolerated", False)]
# Images, the tolerance, and the share of other answers that differ.
FEW_IMAGES = [(40, 0.03, 0), (40, 0.12, 0), (100, 0.01, 0), (100, 0.05, 0), (400, 0.0125, 0)]
FEW_IMAGES += [(400, 0.02, 0.05), (1000, 0.005, 0), (1000, 0.01, 0), (1000, 0.01, 0.05)]


def cases(errors: Any) -> list[tuple[str, Any, dict[str, Any]]]:
    return [
        ("ResNet-18 against ResNet-50", resnet18, {}),
        ("2 points worse, 5% of answers differ", with_changes(0.02, 0.05), {}),
        ("2 points worse, 19% differ", with_changes(0.02, 0.19), {}),
        ("mCE worse by the tolerance, 1% differ", with_mce_loss(errors, 0.005, 0.01), {}),
        ("mCE worse by the tolerance, 5% differ", with_mce_loss(errors, 0.005, 0.05), {}),
        ("The same predictions", with_changes(0, 0), {}),
        ("Equally good, 1% differ", with_changes(0, 0.01), {}),
        ("Equally good, 5% differ", with_changes(0, 0.05), {}),
        ("Equally good, 19% differ", swapped_by_image, {}),
        ("Equally good, 19% differ, on 100 images x 75 conditions", swapped_by_image, SMALL),
        ("ResNet-18 against ResNet-50, on 100 images x 75 conditions", resnet18, SMALL),
        *(
            (
                f"{100 * share:g}% of {images:,} images fail, tolerance {100 * share:g}"
                + (f", {differing:.0%} of other answers differ" if differing else ""),
                failing_images(share, differing),
                {
                    "images": images,
                    "passes": 75 * images,
                    "classes": 4,
                    "tolerance": share,
                    "rules": ["top1"],
                },
            )
            for images, share, differing in FEW_IMAGES
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=300)
    arguments = parser.parse_args()
    errors = real_errors(arguments.data)[0]
    print("| Candidate | Median passes | Sure fail | Sure pass | Late fail | Late pass | As measured |")
    print("|---" + "|--:" * 6 + "|")
    for name, make, options in cases(errors):
        found = simulate(errors, make, arguments.trials, **options)
        shares = (f"{sum(item[:2] == kind for item in found) / len(found):.1%}" for kind in COLUMNS)
        passes = statistics.median(item.passes for item in found)
        print(f"| {name} | {passes:,.0f} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
