"""The views of a `Trace`. Each takes the trace and a block number, and returns no panel if it does not apply."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from askvit.errors import InputError, format_option
from askvit.explanation.trace import Trace
from askvit.models.architectures.ask_vit import MixerBlock
from askvit.models.architectures.layers import Block, SelectiveKernel
from askvit.models.architectures.resnet_se_vit import ResidualProjection
from askvit.report.figure import Panel


def make_attention_panels(trace: Trace, block: int) -> list[Panel]:
    """Show the attention weight on each patch: the class token's if there is one, or else the mean over queries."""
    layers = []
    for weights in trace.attention_weights:
        if grid_size := trace.infer_grid_size(weights.shape[1]):
            layers.append((weights, grid_size))
    if not layers:
        return []
    weights, grid_size = _select_block(layers, block)
    patch_count = math.prod(grid_size)
    has_class_token = weights.shape[1] > patch_count
    if has_class_token:
        weights = weights[:1]
    patch_weights = weights.mean(0)[-patch_count:]
    return [Panel("Attention", patch_weights.view(grid_size), "overlay")]


def make_feature_panels(trace: Trace, block: int) -> list[Panel]:
    """Show the last feature map that the prediction depends on."""
    last_layer = _find_last_feature_map(trace)
    if last_layer is None:
        return []
    feature_map, _ = last_layer
    return [Panel("Features", _compute_contrast(feature_map))]


def make_cam_panels(trace: Trace, block: int) -> list[Panel]:
    """Show Grad-CAM (Selvaraju et al., 2017) on the last feature map, for the predicted class."""
    last_layer = _find_last_feature_map(trace)
    if last_layer is None:
        return []
    feature_map, gradient = last_layer
    channel_weights = gradient.mean((1, 2), keepdim=True)
    return [Panel("Class activation", (feature_map * channel_weights).sum(0).relu(), "overlay")]


def make_block_panels(trace: Trace, block: int) -> list[Panel]:
    """Show a block's input, and the residual sums of its attention and of its SE or SK unit."""
    layers = _find_layers(trace, Block)
    if not layers:
        return []
    layer = _select_block(layers, block)
    activations = {"X": trace.inputs[layer], "X + attention": trace.inputs[layer] + trace.outputs[layer.attn]}
    if isinstance(layer, MixerBlock):
        unit_name = "SK" if isinstance(layer.mixer.unit, SelectiveKernel) else "SE"
        activations[f"X + {unit_name}"] = trace.inputs[layer.mixer] + trace.outputs[layer.mixer]
    return _make_contrast_panels(trace, activations)


def make_branch_panels(trace: Trace, block: int) -> list[Panel]:
    """Show the mean weight of the 3 x 3 branch in each block's SK unit. The 5 x 5 branch has the remainder."""
    mean_weights = []
    for unit in _find_layers(trace, SelectiveKernel):
        branch_weights = trace.outputs[unit.select].view(2, -1).softmax(0)  # (branches, channels)
        mean_weights.append(branch_weights[0].mean())
    if not mean_weights:
        return []
    return [Panel("SK's 3 x 3 share by block", torch.stack(mean_weights), "bars")]


def make_projection_panels(trace: Trace, block: int) -> list[Panel]:
    """Show the intermediate activations of a block's ResNet-SE value projection."""
    value_projections = _find_layers(trace, ResidualProjection)[2::3]  # a block runs query, key and value in order
    if not value_projections:
        return []
    projection = _select_block(value_projections, block)
    activations = {"Input": trace.inputs[projection], "BN": trace.outputs[projection.body]}
    if not isinstance(projection.se, nn.Identity):
        activations["SE"] = trace.outputs[projection.se]
    activations["Sum"] = trace.inputs[projection.act]
    activations["ReLU"] = trace.outputs[projection.act]
    return _make_contrast_panels(trace, activations)


VIEWS: dict[str, Callable[[Trace, int], list[Panel]]] = {
    "attention": make_attention_panels,
    "features": make_feature_panels,
    "cam": make_cam_panels,
    "block": make_block_panels,
    "branches": make_branch_panels,
    "projection": make_projection_panels,
}


def _compute_contrast(feature_map: Tensor) -> Tensor:
    """Return the RMS distance (H, W) of each position in `feature_map` (C, H, W) from the mean feature vector.

    The norm of the vectors would be constant after a LayerNorm.
    """
    centered = feature_map - feature_map.mean((1, 2), keepdim=True)
    return centered.square().mean(0).sqrt()


def _make_contrast_panels(trace: Trace, activations_by_title: dict[str, Tensor]) -> list[Panel]:
    panels = []
    for title, activations in activations_by_title.items():
        feature_map = trace.to_feature_map(activations)
        if feature_map is not None:
            panels.append(Panel(title, _compute_contrast(feature_map)))
    return panels


def _find_layers[T](trace: Trace, layer_type: type[T]) -> list[T]:
    """Return the layers of `layer_type`, in execution order."""
    return [layer for layer in trace.outputs if isinstance(layer, layer_type)]


def _select_block[T](layers: Sequence[T], block: int) -> T:
    """Return the item for `block`, which counts from 1, or backwards from -1."""
    if not 0 < abs(block) <= len(layers):
        raise InputError(
            f"{format_option('block', block)} is out of range: the model's blocks are 1 to {len(layers)}, "
            "or -1 for the last."
        )
    if block > 0:
        return layers[block - 1]
    return layers[block]


def _find_last_feature_map(trace: Trace) -> tuple[Tensor, Tensor] | None:
    """Return the last feature map (C, H, W) on which the top logit has a nonzero gradient, and that gradient.

    With a class token, the gradient on the last block's patch tokens is zero.
    """
    if not trace.logits.requires_grad:
        return None
    for output in reversed(trace.graph_outputs):
        if not output.requires_grad or output.shape == trace.image.shape:
            continue
        feature_map = trace.to_feature_map(output.detach())
        if feature_map is None:
            continue
        (gradient,) = torch.autograd.grad(trace.logits.max(), output, retain_graph=True, materialize_grads=True)
        gradient_map = trace.to_feature_map(gradient)
        if gradient_map is not None and gradient_map.any():
            return feature_map, gradient_map
    return None
