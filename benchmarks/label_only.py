"""Compares the label-only attacks with the verdict (Linf), and with the HopSkipJump of Foolbox and ART (L2).

python benchmarks/label_only.py [MODEL] DATA linf --first 200
python benchmarks/label_only.py [MODEL] DATA l2 --first 200 [--peers foolbox art]
"""

import time
from functools import partial

import numpy as np
import torch
from arguments import make_parser

import askvit
from askvit.data.splits import load_evaluation_split
from askvit.pipeline.preprocessing import resolve_preprocessing
from askvit.runtime.pixel_conversion import to_float

BOUNDARY_SCALE = 1.001
PEER_ITERATIONS = 27  # about 10,000 queries for each image
FOOLBOX_BATCH_SIZE = 16  # it normalizes its step over the whole batch, so single images are stronger and slower


class CountingModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.query_count = 0

    def forward(self, images):
        self.query_count += len(images)
        return self.model(images.float())  # ART's bisection makes float64 images


def run_foolbox(model, images, labels, batch_size):
    import foolbox

    peer_model = foolbox.PyTorchModel(model, (0, 1), device=images.device)
    attack = foolbox.attacks.HopSkipJumpAttack(steps=PEER_ITERATIONS)
    start_attack = foolbox.attacks.LinearSearchBlendedUniformNoiseAttack(steps=50)
    examples = []
    for batch, batch_labels in zip(images.split(batch_size), labels.split(batch_size), strict=True):
        criterion = foolbox.Misclassification(batch_labels)
        starts = start_attack.run(peer_model, batch, criterion)
        # Foolbox raises if noise has an image's own class. Such an image starts from an image of another class.
        for index in (model(starts).argmax(1) == batch_labels).nonzero()[:, 0]:
            starts[index] = images[labels != batch_labels[index]][0]
        examples.append(attack.run(peer_model, batch, criterion, starting_points=starts))
    return torch.cat(examples)


def run_art(model, images, labels):
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import PyTorchClassifier

    num_classes = model(images[:1]).shape[1]
    loss = torch.nn.CrossEntropyLoss()
    peer_model = PyTorchClassifier(model, loss, images.shape[1:], num_classes, clip_values=(0, 1), device_type="cpu")
    attack = HopSkipJump(peer_model, batch_size=128, max_iter=PEER_ITERATIONS, verbose=False)
    return torch.from_numpy(attack.generate(images.numpy()))


def run_askvit(model, images, labels, query_count):
    attack = askvit.attacks.CGBA(queries=query_count)
    max_distance = images[0].numel() ** 0.5  # so that no example is projected
    return attack(lambda batch: model(batch).argmax(1), images, labels, norm="l2", eps=max_distance, seed=0)


PEERS = {
    "art": run_art,
    "foolbox": partial(run_foolbox, batch_size=FOOLBOX_BATCH_SIZE),
    "foolbox-single": partial(run_foolbox, batch_size=1),
}


def compare_l2(model, images, labels, peer_names, query_count):
    is_correct = model(images).argmax(1) == labels
    images = images[is_correct]
    labels = labels[is_correct]
    runners = {"askvit": partial(run_askvit, query_count=query_count), **PEERS}
    print(f"{len(images)} correctly classified images")
    for name in ("askvit", *peer_names):
        torch.manual_seed(0)
        np.random.seed(0)
        counting_model = CountingModel(model).eval()
        start_time = time.perf_counter()
        examples = runners[name](counting_model, images, labels)
        seconds = time.perf_counter() - start_time
        # The examples lie on the decision boundary, where the rounding of another batch size could decide.
        is_misclassified = model(images.lerp(examples, BOUNDARY_SCALE).clamp(0, 1)).argmax(1) != labels
        distances = (examples - images).flatten(1).norm(dim=1).where(is_misclassified, torch.inf)
        print(
            f"{name}: median distance {np.median(distances.numpy()):.3f}, {int(distances.isinf().sum())} failures, "
            f"{counting_model.query_count / len(images):,.0f} queries for each image, {seconds:.1f} s",
            flush=True,
        )


def compare_linf(model, images, labels):
    """RayS runs on the images that the verdict breaks. The others count as robust, which can only widen the gap."""
    verdict = askvit.evaluate(model, (images, labels), eps=8 / 255)
    is_broken = verdict.clean & ~verdict.robust
    data = (images[is_broken], labels[is_broken])
    result = askvit.evaluate(lambda batch: model(batch).argmax(1), data, eps=8 / 255)
    robust_count = int(verdict.robust.sum())
    print(f"Of {len(images)} images, {int(verdict.clean.sum())} are correct and the verdict leaves {robust_count}.")
    for query_count in (1000, 2500, 5000, 10_000):
        is_missed = result.robust | (result.attacks[0].queries > query_count)
        print(f"RayS leaves {robust_count + int(is_missed.sum())} after {query_count:,} queries for each image.")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("norm", choices=("linf", "l2"))
    parser.add_argument("--first", type=int, default=200)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--queries", type=int, default=2400, help="of askvit's L2 attack, for each image")
    arguments = parser.parse_args()

    model = askvit.load(arguments.model).requires_grad_(False)
    dataset = load_evaluation_split(arguments.data)[: arguments.first]
    images = to_float(dataset.read(resolve_preprocessing(model.metadata, dataset, None))).contiguous()
    if arguments.norm == "linf":
        compare_linf(model, images, dataset.labels)
    else:
        compare_l2(model, images, dataset.labels, arguments.peers, arguments.queries)


if __name__ == "__main__":
    main()
