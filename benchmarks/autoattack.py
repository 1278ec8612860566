"""Compares askvit's `autoattack` with stored results of the original implementation, image by image.

    python benchmarks/autoattack.py MODEL DATA REFERENCE.json KEY

Under KEY, the reference has a string "robust" with one digit for each of the first test images at Linf 8/255.
"""

import json
import sys
from pathlib import Path

import torch

import askvit


def main():
    model, data, reference_path, key = sys.argv[1:]
    reference = json.loads(Path(reference_path).read_text())[key]
    is_reference_robust = torch.tensor([digit == "1" for digit in reference["robust"]])
    result = askvit.evaluate(model, data, eps="8/255", attacks="autoattack", first=len(is_reference_robust))
    askvit_only_count = int((is_reference_robust & ~result.robust).sum())
    reference_only_count = int((result.robust & ~is_reference_robust).sum())
    attack_result = result.attacks[0]
    print(
        f"{len(result.robust):,} images, {int(result.clean.sum())} correct; robust: {int(result.robust.sum())}, "
        f"reference {int(is_reference_robust.sum())}"
    )
    print(f"broken only by askvit: {askvit_only_count}; only by the reference: {reference_only_count}")
    print(
        f"{dict(attack_result.broken_by)}; {attack_result.pass_counter}; {attack_result.seconds:.0f} s; "
        f"reliable: {result.reliable} {result.warnings}"
    )


if __name__ == "__main__":
    main()
