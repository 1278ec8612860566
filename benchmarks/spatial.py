"""Compares the spatial verdict with Foolbox's and ART's grids on the same model and images: strength, time and passes.

    python benchmarks/spatial.py [MODEL] DATA --images 200 [--eps 1/3] [--peers foolbox art]

Both peers get the conventional grid of 31 angles and 5 x 5 shifts. They shift before they rotate, so the corners of
their sets differ slightly from askvit's. ART interpolates with cubic splines and returns one transform for all images;
it is credited here with every error that the model made during its search.
The verdict's measurements cover the whole `askvit.evaluate` call.
"""

from dataclasses import astuple

import foolbox
import torch
from arguments import make_parser
from art.attacks.evasion import SpatialTransformation
from art.estimators.classification import PyTorchClassifier
from attacks import InstrumentedModel, ModelUsage, get_synchronized_time, load_model_and_images

import askvit
from askvit.attacks.geometric.spatial_search import MIN_ANGLE_COUNT, SHIFT_COUNT
from askvit.threat_models.registry import make_threat_model


def run_foolbox(model, images, labels, threat):
    attack = foolbox.attacks.SpatialAttack(threat.max_shift, threat.max_degrees, SHIFT_COUNT, MIN_ANGLE_COUNT)
    _, _, is_broken = attack(foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device), images, labels)
    return ~is_broken


def run_art(model, images, labels, threat):
    logits = model(images)
    is_robust = (logits.argmax(1) == labels).cpu()

    class RecordingClassifier(PyTorchClassifier):
        def predict(self, x, batch_size):
            scores = super().predict(x.transpose(0, 3, 1, 2), len(x))  # the attack's batch size of 1 is slower
            is_robust.logical_and_(torch.from_numpy(scores).argmax(1) == labels.cpu())
            return scores

    classifier = RecordingClassifier(
        model, torch.nn.CrossEntropyLoss(), images.shape[1:], logits.shape[1], channels_first=False, clip_values=(0, 1)
    )
    shift_percent = 100 * threat.max_shift / images.shape[2]
    attack = SpatialTransformation(classifier, shift_percent, SHIFT_COUNT, threat.max_degrees, MIN_ANGLE_COUNT, False)
    attack.generate(images.permute(0, 2, 3, 1).cpu().numpy())  # with channels first, it shifts along one axis only
    return is_robust


PEERS = {"foolbox": run_foolbox, "art": run_art}


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--eps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args(argv)

    model, images, labels = load_model_and_images(arguments.model, arguments.data, arguments.images, arguments.weights)
    device = images.device
    threat = make_threat_model(arguments.eps, threat="spatial", shape=tuple(images.shape[1:]))
    print(f"{arguments.model} at {threat}, {len(labels):,} images; {device}, {torch.get_num_threads()} threads")
    askvit.evaluate(model, (images[:8], labels[:8]), attacks="fgsm")  # a warm-up for all libraries

    results = []
    for seed in range(arguments.seeds):
        start_time = get_synchronized_time(device)
        result = askvit.evaluate(model, (images, labels), threat=threat, seed=seed)
        seconds = get_synchronized_time(device) - start_time
        pass_count = len(labels) + sum(astuple(result.attacks[0].pass_counter))
        results.append((result.robust, seconds, pass_count))
        print(
            f"verdict, seed {seed}: {int(result.robust.sum())} robust of {int(result.clean.sum())} correct, "
            f"{seconds:.1f} s, {pass_count:,} passes; {dict(result.attacks[0].broken_by)}",
            flush=True,
        )

    for name in arguments.peers:
        usage = ModelUsage()
        start_time = get_synchronized_time(device)
        is_peer_robust = PEERS[name](InstrumentedModel(model, usage), images, labels, threat).cpu()
        peer_seconds = get_synchronized_time(device) - start_time
        print(f"{name}: {int(is_peer_robust.sum())} robust, {peer_seconds:.1f} s, {usage.forward_count:,} passes")
        for seed, (is_robust, seconds, pass_count) in enumerate(results):
            print(
                f"  seed {seed}: broken only by the verdict {int((is_peer_robust & ~is_robust).sum())}, "
                f"only by {name} {int((is_robust & ~is_peer_robust).sum())}; "
                f"{peer_seconds / seconds:.1f}x the speed, {usage.forward_count / pass_count:.1f}x fewer passes",
                flush=True,
            )


if __name__ == "__main__":
    main()
