"""Times each threat model and certification on inputs of unusual sizes, to expose work that grows outside the model.

    python benchmarks/features.py [CASE ...]

The model is a small, smooth CNN with random weights, and the labels are its predictions on smooth noise.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import askvit


@dataclass(frozen=True)
class Case:
    image_count: int
    shape: tuple
    num_classes: int
    search_image_count: int  # for the features other than Linf, which take far more passes


CASES = {
    "10": Case(10, (1, 28, 28), 2, 10),
    "50000": Case(50_000, (1, 28, 28), 10, 200),
    "384px": Case(10, (3, 384, 384), 2, 2),
    "1000-classes": Case(1000, (3, 32, 32), 1000, 50),
}
FEATURES = {
    "linf": partial(askvit.evaluate, eps=1 / 255),
    "l1": partial(askvit.evaluate, norm="l1", eps=2),
    "l0": partial(askvit.evaluate, norm="l0", eps=2),
    "patch": partial(askvit.evaluate, threat="patch:size=2"),
    "spatial": partial(askvit.evaluate, threat="spatial:degrees=3:shift=0"),
    "corruptions": partial(askvit.evaluate, threat="corruptions"),
    "certify": partial(askvit.certify, sigma=0.25, eps=0.25, samples=1000),
}


def make_model_and_data(case):
    torch.manual_seed(0)
    channel_count, height, width = case.shape
    model = nn.Sequential(
        nn.Conv2d(channel_count, 8, 4, 4),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.BatchNorm1d(128, momentum=None),
        nn.Linear(128, case.num_classes),
    )
    images = F.interpolate(torch.rand(case.image_count, channel_count, 4, 4), (height, width), mode="bilinear")
    with torch.no_grad():
        model(images[:1000])  # estimates BatchNorm's statistics, so that every class is predicted
        labels = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(1000)])
    return model, (images, labels)


def main():
    for case_name in sys.argv[1:] or CASES:
        case = CASES[case_name]
        model, (images, labels) = make_model_and_data(case)
        for name, run_feature in FEATURES.items():
            image_count = case.image_count if name == "linf" else case.search_image_count
            start_time = time.perf_counter()
            run_feature(model, (images[:image_count], labels[:image_count]))
            print(
                f"{case_name:13}{name:12}{image_count:7,} images {time.perf_counter() - start_time:7.1f} s", flush=True
            )


if __name__ == "__main__":
    main()
