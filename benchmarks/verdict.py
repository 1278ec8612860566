"""Compares the verdict with standard AutoAttack on the same model and images: strength, time and passes.

    python benchmarks/verdict.py [MODEL] DATA --images 1000 [--weights RUN] [--eps 0.5 --norm l2]

The verdict's measurements cover the whole `askvit.evaluate` call: the clean pass, the model optimization, the
diagnostics and the verification.

AutoAttack takes hours on a slow machine. With `--reference FILE.json KEY PASSES`, its robust images are the stored
ones, as benchmarks/autoattack.py reads them, and it runs on only --peer-images. Its time is then scaled to the PASSES
of the stored run.
"""

import json
from dataclasses import astuple
from pathlib import Path
from statistics import median

import torch
from arguments import make_parser
from attacks import PEER_BATCH_SIZE, InstrumentedModel, ModelUsage, get_synchronized_time, load_model_and_images
from peers import NORM_NAMES
from pyautoattack import AutoAttack

import askvit
from askvit.attacks.verification import verify_candidates
from askvit.classifiers.wrapping import wrap_classifier
from askvit.threat_models.registry import make_threat_model


def run_autoattack(model, images, labels, threat, batch_size):
    """Return which images are robust, the seconds and the pass count. AutoAttack's epsilon bound is not checked."""
    device = images.device
    usage = ModelUsage()
    peer_model = InstrumentedModel(model, usage)
    with wrap_classifier(model, images) as reference_model:
        norm = NORM_NAMES[threat.norm]
        suite = AutoAttack(peer_model, norm=norm, eps=threat.eps, seed=0, version="standard", device=device)
        start_time = get_synchronized_time(device)
        candidates, _ = suite.run_standard_evaluation(images, labels, batch_size=batch_size)
        seconds = get_synchronized_time(device) - start_time
        is_correct = reference_model.compute_logits(images).argmax(1) == labels
        verification = verify_candidates(reference_model, threat, candidates.clamp(0, 1), images, labels)
    is_robust = (is_correct & ~verification.is_misclassified).cpu()
    pass_count = usage.forward_count + usage.backward_count
    print(f"clean: {int(is_correct.sum())} correct")
    print(f"AutoAttack: {int(is_robust.sum())} robust, {seconds:.1f} s, {pass_count:,} passes")
    return is_robust, seconds, pass_count


def extrapolate_reference(measurement, path, key, pass_count):
    """Return the stored run of AutoAttack as `run_autoattack` would, at the seconds per pass of `measurement`."""
    _, measured_seconds, measured_pass_count = measurement
    is_robust = torch.tensor([digit == "1" for digit in json.loads(Path(path).read_bytes())[key]["robust"]])
    seconds = measured_seconds * int(pass_count) / measured_pass_count
    print(f"AutoAttack, stored: {int(is_robust.sum())} robust, {seconds:.1f} s by extrapolation")
    return is_robust, seconds, int(pass_count)


def compare_verdict(model, images, labels, threat, reference, seed_count):
    """Print a line for each seed, and return what `main` does. `reference` is as `run_autoattack` returns it."""
    is_peer_robust, peer_seconds, peer_pass_count = reference
    device = images.device
    speedups = []
    for seed in range(seed_count):
        start_time = get_synchronized_time(device)
        result = askvit.evaluate(model, (images, labels), seed=seed, **threat.to_dict())
        seconds = get_synchronized_time(device) - start_time
        speedups.append(peer_seconds / seconds)
        attack_result = result.attacks[0]
        pass_count = len(labels) + sum(astuple(attack_result.pass_counter))
        verdict_only_count = int((is_peer_robust & ~result.robust).sum())
        peer_only_count = int((result.robust & ~is_peer_robust).sum())
        print(
            f"verdict, seed {seed}: {int(result.robust.sum())} robust; "
            f"broken only by it {verdict_only_count}, only by the reference {peer_only_count}; "
            f"{seconds:.2f} s ({speedups[-1]:.1f}x), {pass_count:,} passes ({peer_pass_count / pass_count:.1f}x); "
            f"reliable: {result.reliable} {dict(attack_result.diagnostics)}",
            flush=True,
        )
    return median(speedups), int(is_peer_robust.sum()), int(result.robust.sum())


def main(argv=None):
    """Return the median speedup, AutoAttack's robust image count, and the verdict's for the last seed."""
    parser = make_parser(__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--eps")
    parser.add_argument("--norm")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=PEER_BATCH_SIZE)
    parser.add_argument("--reference", nargs=3, metavar=("FILE", "KEY", "PASSES"))
    parser.add_argument("--peer-images", type=int, default=100)
    arguments = parser.parse_args(argv)

    threat = make_threat_model(arguments.eps, arguments.norm)
    model, images, labels = load_model_and_images(arguments.model, arguments.data, arguments.images, arguments.weights)
    device = images.device
    print(f"{arguments.model} at {threat}, {len(labels):,} images; {device}, {torch.get_num_threads()} threads")
    askvit.evaluate(model, (images[:8], labels[:8]), attacks="fgsm")  # a warm-up for both libraries
    peer_rows = slice(arguments.peer_images if arguments.reference else None)
    reference = run_autoattack(model, images[peer_rows], labels[peer_rows], threat, arguments.peer_batch)
    if arguments.reference:
        reference = extrapolate_reference(reference, *arguments.reference)
    return compare_verdict(model, images, labels, threat, reference, arguments.seeds)


if __name__ == "__main__":
    main()
