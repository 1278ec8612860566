"""Compares the L1 or L0 verdict with its reference on the same model and images: strength, time and passes.

    python benchmarks/sparse.py [MODEL] DATA --norm l1 --eps 12 --images 200 [--reference FILE.json]

The reference for L1 is pyautoattack's standard suite. For L0 it is 10,000 steps of sPGD, then 10,000 queries of
Sparse-RS on the images that are still robust. `--reference` reads an earlier run instead, and compares no times: under
the norm's name, the file has "passes" and a string "robust" with one digit for each of the first test images.
"""

import json
import math
from dataclasses import astuple
from pathlib import Path

import torch
from arguments import make_parser
from attacks import PEER_BATCH_SIZE, load_model_and_images
from verdict import compare_verdict, run_autoattack

import askvit
from askvit.threat_models.registry import make_threat_model

L0_REFERENCE_ATTACKS = ("spgd", "sparse-rs")


def run_l0_reference(model, images, labels, threat):
    """Return which images are robust, the seconds and the pass count."""
    is_robust = torch.ones(len(labels), dtype=torch.bool)
    seconds = 0
    pass_count = 0
    for attack in L0_REFERENCE_ATTACKS:
        if not is_robust.any():
            break
        indices = is_robust.nonzero()[:, 0]
        result = askvit.evaluate(model, (images[indices], labels[indices]), attacks=attack, threat=threat)
        is_robust[indices] = result.robust
        seconds += result.attacks[0].seconds
        pass_count += sum(astuple(result.attacks[0].pass_counter))
        print(f"after {attack}: {int(is_robust.sum())} robust, {seconds:.1f} s, {pass_count:,} passes", flush=True)
    return is_robust, seconds, pass_count


def read_reference(path, norm, image_count):
    """Return which images are robust, NaN for the seconds, and the pass count."""
    record = json.loads(Path(path).read_text())[norm]
    is_robust = torch.tensor([digit == "1" for digit in record["robust"]])
    if len(is_robust) != image_count:
        raise SystemExit(f"{path} has {len(is_robust)} images, got --images {image_count}.")
    print(f"stored reference: {int(is_robust.sum())} robust, {record['passes']:,} passes")
    return is_robust, math.nan, record["passes"]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--norm", choices=["l1", "l0"], required=True)
    parser.add_argument("--eps", required=True)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--reference")
    arguments = parser.parse_args()

    threat = make_threat_model(arguments.eps, arguments.norm)
    model, images, labels = load_model_and_images(arguments.model, arguments.data, arguments.images, arguments.weights)
    print(f"{arguments.model} at {threat}, {len(labels):,} images; {images.device}, {torch.get_num_threads()} threads")
    askvit.evaluate(model, (images[:8], labels[:8]), attacks="fgsm")  # a warm-up for both
    if arguments.reference:
        reference = read_reference(arguments.reference, threat.norm, len(labels))
    elif threat.norm == "l1":
        reference = run_autoattack(model, images, labels, threat, PEER_BATCH_SIZE)
    else:
        reference = run_l0_reference(model, images, labels, threat)
    compare_verdict(model, images, labels, threat, reference, arguments.seeds)


if __name__ == "__main__":
    main()
