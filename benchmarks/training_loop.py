"""Compares askvit's callable PGD-10 with torchattacks' inside a plain PyTorch training loop.

    python benchmarks/training_loop.py file.py:function DATA [--steps 100] [--images 1000]

Two copies of the model, with the same new random weights, take the same batches of 128 in alternation. Each is trained
on one library's examples, with all 10 steps run. `--images 0` skips the final verdicts.
"""

import argparse
import copy
from statistics import median

import torch
import torchattacks
from attacks import get_synchronized_time, load_model_and_images
from torch.nn import functional as F

import askvit

BATCH_SIZE = 128
EPS = 8 / 255
STEP_SIZE = 2 / 255
LEARNING_RATE = 2e-3


def attack_with_askvit(model, images, labels):
    return askvit.attacks.PGD(steps=10, step_size=STEP_SIZE)(model, images, labels, eps=EPS)


def attack_with_torchattacks(model, images, labels):
    return torchattacks.PGD(model, eps=EPS, alpha=STEP_SIZE, steps=10)(images, labels)


ATTACKS = {"askvit": attack_with_askvit, "torchattacks": attack_with_torchattacks}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--images", type=int, default=1000, help="held out from training, for the verdicts")
    arguments = parser.parse_args()

    training_count = arguments.steps * BATCH_SIZE
    model, images, labels = load_model_and_images(arguments.model, arguments.data, training_count + arguments.images)
    torch.manual_seed(0)
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    models = {name: copy.deepcopy(model).train().requires_grad_() for name in ATTACKS}
    optimizers = {name: torch.optim.AdamW(models[name].parameters(), LEARNING_RATE) for name in ATTACKS}
    attack_seconds = {name: [] for name in ATTACKS}

    for step, indices in enumerate(torch.arange(training_count).split(BATCH_SIZE)):
        rows = arguments.images + indices % (len(images) - arguments.images)
        for name, attack in ATTACKS.items():
            start_time = get_synchronized_time(images.device)
            examples = attack(models[name], images[rows], labels[rows])
            attack_seconds[name].append(get_synchronized_time(images.device) - start_time)
            optimizer = optimizers[name]
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / arguments.steps)
            optimizer.zero_grad()
            F.cross_entropy(models[name](examples), labels[rows]).backward()
            optimizer.step()

    for name in ATTACKS:
        print(f"{name}: {1000 * median(attack_seconds[name]):.0f} ms for each attack (median)")
        if arguments.images:
            print(askvit.evaluate(models[name], (images[: arguments.images], labels[: arguments.images]), eps=EPS))


if __name__ == "__main__":
    main()
