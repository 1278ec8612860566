"""The CIFAR ResNets of Mahmood et al. (2021), which are the baselines in Table 7 of the ASK-ViT paper."""

from timm.layers import to_2tuple
from torch import Tensor, nn

from askvit.errors import require_positive
from askvit.models.architectures.layers import init_conv_layers, make_conv_bn
from askvit.models.architectures.network import ImageSize, Network, register

STEM_WIDTH = 16
STAGES = ((16, 64, 1), (64, 128, 2), (128, 256, 2))  # hidden channels, output channels, stride


class Bottleneck(nn.Module):
    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, stride: int, has_preactivation: bool
    ) -> None:
        super().__init__()
        preactivation: nn.Module = nn.Identity()
        if has_preactivation:
            preactivation = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            preactivation,
            make_conv_bn(in_channels, hidden_channels, 1, stride, bias=True),
            nn.ReLU(inplace=True),
            make_conv_bn(hidden_channels, hidden_channels, 3, bias=True),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden_channels, out_channels, 1),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = nn.Conv2d(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.body(x)).relu_()


class CifarResNet(Network):
    """A ResNet with `blocks` bottleneck blocks in each of three stages.

    With `map_side`, the stem has a stride that reduces the image's shorter side to about that size.
    """

    MEAN = (0.5, 0.5, 0.5)
    STD = (0.5, 0.5, 0.5)

    def __init__(
        self,
        *,
        blocks: int,
        map_side: int | None = None,
        img_size: ImageSize = 32,
        in_chans: int = 3,
        num_classes: int = 10,
    ) -> None:
        require_positive(blocks=blocks, map_side=map_side)
        super().__init__(img_size, in_chans, num_classes, num_features=STAGES[-1][1])
        stem_stride = 1
        if map_side:
            stem_stride = max(min(to_2tuple(img_size)) // map_side, 1)
        stem_kernel_size = (stem_stride + 2) | 1  # rounded up to an odd size
        stem_conv = make_conv_bn(in_chans, STEM_WIDTH, stem_kernel_size, stem_stride, bias=True)
        self.stem = nn.Sequential(stem_conv, nn.ReLU(inplace=True))

        self.blocks = nn.Sequential()
        in_channels = STEM_WIDTH
        for hidden_channels, out_channels, stage_stride in STAGES:
            for stride in [stage_stride] + [1] * (blocks - 1):
                has_preactivation = len(self.blocks) > 0
                self.blocks.append(Bottleneck(in_channels, hidden_channels, out_channels, stride, has_preactivation))
                in_channels = out_channels
        self.norm = nn.BatchNorm2d(in_channels)
        init_conv_layers(self, "fan_in")

    def features(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.stem(x)))

    def pool(self, features: Tensor) -> Tensor:
        return features.mean((2, 3))


register(CifarResNet, {"cifar_resnet56": {"blocks": 6}, "cifar_resnet164": {"blocks": 18}})
