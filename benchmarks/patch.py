"""Compares the patch verdict with LOAP's schedule on the same model and images: strength and passes.

    python benchmarks/patch.py [MODEL] DATA --images 200 [--size 4] [--reference FILE.json]

The verdict's passes cover the whole `askvit.evaluate` call. A reference file replaces the run of LOAP: under "patch"
it has "passes", and a string "robust" with one digit for each of the first images.
"""

import json
from dataclasses import astuple
from pathlib import Path

import torch
from arguments import make_parser
from attacks import load_model_and_images
from loap import run_loap

import askvit


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--size", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--reference", type=Path)
    arguments = parser.parse_args(argv)

    model, images, labels = load_model_and_images(arguments.model, arguments.data, arguments.images, arguments.weights)
    if arguments.reference:
        reference = json.loads(arguments.reference.read_text())["patch"]
        is_peer_robust = torch.tensor([digit == "1" for digit in reference["robust"]])
        peer_pass_count = reference["passes"]
        if len(is_peer_robust) != len(labels):
            parser.error(f"{arguments.reference} has {len(is_peer_robust)} images, but --images is {len(labels)}.")
    else:
        torch.manual_seed(0)
        is_peer_robust, pass_counts = run_loap(model, images, labels, arguments.size)
        is_peer_robust = is_peer_robust.cpu()
        peer_pass_count = int(pass_counts.sum())
    print(f"LOAP: {int(is_peer_robust.sum())} of {len(labels):,} images robust, {peer_pass_count:,} passes")

    for seed in range(arguments.seeds):
        result = askvit.evaluate(model, (images, labels), threat=f"patch:size={arguments.size}", seed=seed)
        pass_count = len(labels) + sum(astuple(result.attacks[0].pass_counter))
        print(
            f"verdict, seed {seed}: {int(result.robust.sum())} robust; "
            f"broken only by it {int((is_peer_robust & ~result.robust).sum())}, "
            f"only by LOAP {int((result.robust & ~is_peer_robust).sum())}; "
            f"{pass_count:,} passes ({peer_pass_count / pass_count:.1f}x); reliable: {result.reliable}",
            flush=True,
        )


if __name__ == "__main__":
    main()
