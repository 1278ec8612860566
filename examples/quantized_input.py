"""A quantizer hides the gradient from PGD. The verdict finds the quantizer and attacks through it."""

import torch
from torch import nn

import askvit


class Quantize(nn.Module):
    def forward(self, images):
        return (images * 31).round() / 31


torch.manual_seed(0)
model = nn.Sequential(Quantize(), nn.Flatten(), nn.BatchNorm1d(192, momentum=None), nn.Linear(192, 4))
images = torch.rand(64, 3, 8, 8)
labels = model(images).argmax(1)

for attack in ("pgd", "verdict"):
    result = askvit.evaluate(model, (images, labels), eps=8 / 255, attacks=attack)
    print(f"{attack}: {result.robust_accuracy:.0%} robust")
print("Discrete steps:", *result.discrete_steps)
