"""Evaluate a model that was trained elsewhere, and exit with status 1 unless every class is robust enough."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import askvit

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16  # (N, 1, 8, 8), in [0, 1]
labels = torch.tensor(digits.target)

torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[:1200]), labels[:1200]).backward()
    optimizer.step()

result = askvit.evaluate(model, (images[1200:], labels[1200:]), eps=0.02)
print(f"Robust accuracy: {result.robust_accuracy:.1%}. Worst class: {result.worst_class_robust_accuracy:.1%}.")
if not result.meets(0.75, class_robust_accuracy=0.5):
    sys.exit(1)
