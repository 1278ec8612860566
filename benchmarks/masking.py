"""Compares the verdict over several seeds with AutoAttack, on a model whose gradients may be masked.

    python benchmarks/masking.py [MODEL] DATA --eps 0.3 [--weights FILE] [--seeds 10] [--reference autoattack.json]

DATA is an npz file. AutoAttack's result is stored in --reference, and reused if that file exists.
"""

import json
from pathlib import Path

import numpy as np
import torch
from arguments import make_parser
from pyautoattack import AutoAttack
from torch import nn

import askvit


class PassCounter(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.pass_count = 0

    def forward(self, images):
        logits = self.model(images)
        self.count_passes(logits)
        if logits.requires_grad:
            logits.register_hook(self.count_passes)
        return logits

    def count_passes(self, batch):
        self.pass_count += len(batch)


def load_npz(path):
    """Return float images (N, C, H, W) and labels."""
    arrays = np.load(path)
    images = torch.from_numpy(arrays["images"])
    if images.ndim == 3:
        images = images[:, None]
    if images.shape[-1] in (1, 3):
        images = images.permute(0, 3, 1, 2)
    if images.dtype == torch.uint8:
        images = images / 255
    return images.contiguous(), torch.from_numpy(arrays["labels"]).long()


def run_autoattack(model, images, labels, eps):
    counter = PassCounter(model).eval()
    suite = AutoAttack(counter, norm="Linf", eps=eps, seed=0, version="standard", device="cpu")
    adversarial_images, _ = suite.run_standard_evaluation(images, labels, batch_size=250)
    is_robust = (model(images).argmax(1) == labels) & (model(adversarial_images).argmax(1) == labels)
    return {"robust": is_robust.int().tolist(), "passes": counter.pass_count}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--eps", type=float, required=True)
    parser.add_argument("--weights")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--reference", type=Path)
    arguments = parser.parse_args()

    model = askvit.load(arguments.model, weights=arguments.weights).requires_grad_(False)
    images, labels = load_npz(arguments.data)
    if arguments.reference:
        if not arguments.reference.exists():
            arguments.reference.write_text(json.dumps(run_autoattack(model, images, labels, arguments.eps)))
        reference = json.loads(arguments.reference.read_text())
        print(f"AutoAttack: {sum(reference['robust'])} robust, {reference['passes']:,} passes")

    for seed in range(arguments.seeds):
        result = askvit.evaluate(model, (images, labels), eps=arguments.eps, seed=seed)
        record = result.to_dict()["attacks"][0]
        print(
            f"seed {seed}: {int(result.robust.sum())} robust, reliable={result.reliable}, "
            f"{sum(record['passes'].values()):,} passes, {record['evidence']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
