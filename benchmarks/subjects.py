"""Small networks to train as additional models for benchmarks/verdict.py. AutoAttack takes minutes on them."""

from torch import nn


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def _make_cnn(num_classes, activation):
    def make_layer(in_channels, out_channels, stride=1):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation())

    return nn.Sequential(
        make_layer(3, 32, stride=2),
        make_layer(32, 64, stride=2),
        Residual(make_layer(64, 64)),
        make_layer(64, 128, stride=2),
        Residual(make_layer(128, 128)),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(512, num_classes),
    )


def cifar100():
    return _make_cnn(100, nn.ReLU)


def cifar10():
    return _make_cnn(10, nn.SiLU)


def lenet():
    """For 28 px grayscale images. Without normalization, its first layer can learn a threshold that masks gradients."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
