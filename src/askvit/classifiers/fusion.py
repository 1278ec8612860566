"""Makes a frozen copy of a module with fused and faster layers."""

import copy
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from askvit.classifiers.cpu_kernels import global_avg_pool
from askvit.classifiers.external import find_external_modules
from askvit.classifiers.layer_calls import LayerCall, record_layer_calls


class GlobalAvgPool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return global_avg_pool(features)


def fuse_and_freeze(module: nn.Module, run_forward: Callable[[nn.Module], object]) -> nn.Module:
    """Return a frozen, channels-last copy of `module`, with each BatchNorm fused into the convolution before it.

    In the copy, a module that runs outside torch is replaced by its converted form.

    `run_forward` makes one pass, which is traced. The trace does not show whether a functional operation reads the
    output of a convolution too, so the caller must compare the outputs of the copy and of `module`.
    """
    fused_module = copy.deepcopy(module)
    for external_module in find_external_modules(fused_module):
        external_module.skips_runtime = True
    with record_layer_calls(fused_module) as calls:
        run_forward(fused_module)
    replacements = _fuse_conv_bn_pairs(calls)

    # A ReLU whose input always comes from a fused pair may overwrite that input.
    fused_output_ids = {id(call.output) for call in calls if call.layer in replacements}
    layers_with_other_inputs = {call.layer for call in calls if id(call.input) not in fused_output_ids}
    for layer in {call.layer for call in calls}:
        if type(layer) is nn.ReLU and layer not in layers_with_other_inputs:
            replacements[layer] = nn.ReLU(inplace=True)
        elif type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
            replacements[layer] = GlobalAvgPool()

    for parent in list(fused_module.modules()):
        for name, child in list(parent.named_children()):
            replacement = replacements.get(child, child)
            if isinstance(replacement, nn.Conv2d):
                replacement.to(memory_format=torch.channels_last)
            setattr(parent, name, replacement)
    return fused_module.requires_grad_(False)


def _fuse_conv_bn_pairs(calls: list[LayerCall]) -> dict[nn.Module, nn.Module]:
    """Return the replacements for each Conv2d and following BatchNorm2d that are both called exactly once."""
    call_counts = Counter(call.layer for call in calls)
    conv_by_output_id = {id(call.output): call.layer for call in calls if type(call.layer) is nn.Conv2d}
    replacements: dict[nn.Module, nn.Module] = {}
    for call in calls:
        batch_norm = call.layer
        if type(batch_norm) is not nn.BatchNorm2d or batch_norm.running_var is None:
            continue
        conv = conv_by_output_id.get(id(call.input))
        if conv is not None and call_counts[conv] == call_counts[batch_norm] == 1:
            replacements[conv] = fuse_conv_bn_eval(conv, batch_norm)
            replacements[batch_norm] = nn.Identity().eval()
    return replacements
