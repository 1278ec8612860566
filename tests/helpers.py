"""Small models whose answers are known."""

import json
import sys
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn


class Linear(nn.Module):
    """A linear classifier, with images that it classifies correctly."""

    def __init__(self, classes=2, shape=(3, 6, 6), count=200, seed=0, dtype=torch.float32):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(classes, *shape, generator=generator, dtype=dtype).flatten(1)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(-weight.sum(1) / 2)
        self.images = torch.rand(count, *shape, generator=generator, dtype=dtype)
        self.labels = self(self.images).argmax(1)
        self.data = self.images, self.labels

    def forward(self, x):
        return x.flatten(1) @ self.weight.T + self.bias

    @torch.no_grad()
    def compute_distances(self, norm):
        """Return each image's exact distance to a misclassification within [0, 1].

        Every pixel moves along its steepest direction until it reaches 0 or 1. Bisection finds the step at which the
        logit of each other class equals the label's.
        """
        pixels = self.images.flatten(1).double()[:, None]
        weight = self.weight.double()
        gradients = weight[None] - weight[self.labels][:, None]  # (N, classes, D)
        logits = self(self.images).double()
        margins = logits.gather(1, self.labels[:, None]) - logits
        max_changes = torch.where(gradients > 0, 1 - pixels, pixels)
        magnitudes = gradients.abs() if norm == "l2" else torch.ones_like(gradients)
        lower_step = torch.zeros_like(margins)
        upper_step = torch.full_like(margins, 100)
        for _ in range(50):
            step = (lower_step + upper_step) / 2
            changes = torch.minimum(step[..., None] * magnitudes, max_changes)
            is_sufficient = (changes * gradients.abs()).sum(2) >= margins
            lower_step = lower_step.where(is_sufficient, step)
            upper_step = step.where(is_sufficient, upper_step)
        distances = changes.norm(2 if norm == "l2" else torch.inf, dim=2)
        return distances.scatter(1, self.labels[:, None], torch.inf).amin(1)

    def get_median_eps(self, norm):
        """Return an eps that breaks about half the images, in the widest nearby gap so that rounding decides none."""
        image_count = len(self.images)
        central_distances = self.compute_distances(norm).sort().values[image_count * 2 // 5 : image_count * 3 // 5]
        index = central_distances.diff().argmax()
        return float(central_distances[index : index + 2].mean())


class Wrapped(nn.Module):
    def __init__(self, inner, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.inner = inner
        self.before = before
        self.after = after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


def make_cnn(shape=(3, 12, 12), classes=4, count=24, seed=0):
    """A CNN with BatchNorm and dropout, large enough to be optimized, in eval mode; and images with its own labels."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(shape[0], 16, 3, padding=1),
        nn.BatchNorm2d(16, momentum=None),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(16, 8, 3, stride=2),
        nn.BatchNorm2d(8, momentum=None),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, classes),
        nn.BatchNorm1d(classes, momentum=None),
    )
    images = torch.rand(count, *shape)
    with torch.no_grad():
        model(images)
        return model.eval(), (images, model(images).argmax(1))


def write_classes(root, colors, count=4, size=(8, 8), seed=0):
    """Write a directory of noisy images for each name in `colors`."""
    rng = np.random.default_rng(seed)
    for name, color in colors.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(np.add(color, rng.integers(-30, 30, (*size, 3))), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


CLASS_COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
TINY_SWITCHES = {"widths": 32, "depths": 1, "heads": 2}
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def encode_png(array):
    file = BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def write_parquet(path, arrays, labels, names):
    features = {"info": {"features": {"label": {"names": names}}}}
    table = pa.table({"img": [{"bytes": encode_png(array), "path": None} for array in arrays], "label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path, row_group_size=5)
