"""Measures each registered network, and writes the table that `askvit models` prints without importing torch."""

import json

import timm
import torch
from timm.layers import QuickGELU
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from askvit.cli.models import CATALOG_PATH
from askvit.models.architectures.network import MODEL_CONFIGS

# These preserve shapes and add no multiply-adds, but take most of the tracing time.
UNCOUNTED_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.ReLU, nn.GELU, QuickGELU)
FLOPS_PER_GMAC = 2e9


def measure_model(name):
    """Return the statistics of the registered network `name`. It runs on the meta device, which only tracks shapes."""
    with torch.device("meta"), torch.no_grad():
        network = timm.create_model(name).eval().requires_grad_(False)
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        for layer_name, layer in list(network.named_modules()):
            if isinstance(layer, UNCOUNTED_LAYERS):
                network.set_submodule(layer_name, nn.Identity())
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, *network.input_size))
    return {
        "name": name,
        "parameter_count": parameter_count,
        "gmacs": counter.get_total_flops() / FLOPS_PER_GMAC,  # in convolutions and matrix products, for one image
        "input_size": network.input_size,
        "num_classes": network.num_classes,
    }


def generate_catalog():
    return "[\n" + ",\n".join(json.dumps(measure_model(name)) for name in MODEL_CONFIGS) + "\n]\n"


if __name__ == "__main__":
    CATALOG_PATH.write_text(generate_catalog(), encoding="utf-8")
