"""Compares the transferability of M-DI²-FGSM with torchattacks' at the same settings. Lower accuracy is stronger.

python benchmarks/transfer.py SOURCE TARGET DATA [SPLIT]
"""

import sys

import torch
from peers import run_torchattacks

import askvit
from askvit.data.splits import load_evaluation_split
from askvit.pipeline.preprocessing import resolve_preprocessing
from askvit.runtime.pixel_conversion import to_float
from askvit.threat_models.lp import Linf

IMAGE_COUNT = 1000
PEER_BATCH_SIZE = 250
THREAT_MODEL = Linf(8 / 255)


def count_robust_under_peer(source_model, target_model, images, labels, attack):
    robust_count = 0
    for image_batch, label_batch in zip(images.split(PEER_BATCH_SIZE), labels.split(PEER_BATCH_SIZE), strict=True):
        adversarial_images = run_torchattacks(source_model, image_batch, label_batch, THREAT_MODEL, attack, None)
        robust_count += int((target_model(adversarial_images).argmax(1) == label_batch).sum())
    return robust_count


def main():
    source_name, target_name, *data_arguments = sys.argv[1:5]
    source_model = askvit.load(source_name).requires_grad_(False)
    target_model = askvit.load(target_name).requires_grad_(False)
    dataset = load_evaluation_split(*data_arguments)[:IMAGE_COUNT]
    images = to_float(dataset.read(resolve_preprocessing(target_model.metadata, dataset, None)))
    labels = dataset.labels
    attack = askvit.attacks.MDI2FGSM()

    for seed in range(3):
        result = askvit.evaluate(
            target_model, (images, labels), eps=THREAT_MODEL.eps, attacks=attack, transfer_from=source_model, seed=seed
        )
        torch.manual_seed(seed)
        is_correct = result.clean
        peer_count = count_robust_under_peer(source_model, target_model, images[is_correct], labels[is_correct], attack)
        print(
            f"seed {seed}: of {len(dataset):,} images askvit leaves {int(result.is_robust.sum())}, "
            f"torchattacks {peer_count}"
        )


if __name__ == "__main__":
    main()
