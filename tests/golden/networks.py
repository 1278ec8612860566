"""The user-defined model of the golden runs."""

from torch import nn


def build_mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
