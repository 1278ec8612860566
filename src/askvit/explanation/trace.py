"""Records one image's forward pass: the input and output of each layer, and the attention weights."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from askvit.classifiers.module import ModuleClassifier

MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens
MIN_GRID_TOKENS = 4
MAX_ATTENTION_WEIGHTS = 2**26  # that are materialized for one fused attention call
SOFTMAX_FUNCTIONS = (Tensor.softmax, torch.softmax, F.softmax)


@dataclass
class Trace:
    """One forward pass.

    Attributes:
        image: The input, (1, C, H, W).
        logits: (num_classes,), attached to the autograd graph.
        inputs: Each layer's first input. These are copies, since a later layer may modify a tensor in place.
        outputs: Each layer's output, also copied.
        graph_outputs: The original outputs in execution order, attached to the autograd graph.
        attention_weights: For each attention layer, (queries, keys), averaged over the heads.
    """

    image: Tensor
    logits: Tensor = field(init=False)
    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    graph_outputs: list[Tensor] = field(default_factory=list)
    attention_weights: list[Tensor] = field(default_factory=list)

    def infer_grid_size(self, token_count: int) -> tuple[int, int] | None:
        """Return the (rows, columns) that `token_count` tokens form after any prefix tokens, or None.

        The grid has about the image's aspect ratio, and is square for a square image.
        """
        height, width = self.image.shape[-2:]
        min_patch_count = max(token_count - MAX_PREFIX_TOKENS, MIN_GRID_TOKENS)
        for patch_count in range(token_count, min_patch_count - 1, -1):
            ideal_row_count = math.sqrt(patch_count * height / width)
            row_counts = {math.floor(ideal_row_count), math.ceil(ideal_row_count)} - {0}
            for row_count in sorted(row_counts, key=lambda count: abs(count - ideal_row_count)):
                column_count, remainder = divmod(patch_count, row_count)
                if remainder == 0 and (row_count == column_count or height != width):
                    return row_count, column_count
        return None

    def to_feature_map(self, activations: Tensor) -> Tensor | None:
        """Return `activations` as (C, H, W) if they are (1, tokens, C), (1, C, H, W) or (1, H, W, C), or else None."""
        if activations.ndim not in (3, 4) or len(activations) != 1:
            return None
        sample = activations[0]
        if sample.ndim == 2:
            grid_size = self.infer_grid_size(len(sample))
            if grid_size is None:
                return None
            patch_tokens = sample[-math.prod(grid_size) :]
            return patch_tokens.T.unflatten(1, grid_size)
        for feature_map in (sample, sample.permute(2, 0, 1)):
            if self.infer_grid_size(feature_map[0].numel()) == feature_map.shape[1:]:
                return feature_map
        return None


@torch.enable_grad()
def record_trace(classifier: ModuleClassifier, image: Tensor) -> Trace:
    """Run `classifier` on `image` (1, C, H, W) with a hook on every layer."""
    trace = Trace(image)

    def record_input(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            trace.inputs[layer] = inputs[0].detach().clone()

    def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            trace.outputs[layer] = output.detach().clone()
            trace.graph_outputs.append(output)

    with ExitStack() as hooks:
        for layer in classifier.module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
                hooks.enter_context(layer.register_forward_hook(record_output))
        with _AttentionRecorder(trace.attention_weights):
            trace.logits = classifier.forward(image.clone().requires_grad_())[0]
    return trace


class _AttentionRecorder(TorchFunctionMode):
    """Appends the weights of each global attention call to `attention_weights`, whether it is fused or a softmax.

    Window attention has a batch size above 1, and is skipped.
    """

    def __init__(self, attention_weights: list[Tensor]) -> None:
        super().__init__()
        self.attention_weights = attention_weights

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        if function is F.scaled_dot_product_attention:
            self._record_fused_attention(args, kwargs, output)
        elif function is F.multi_head_attention_forward:
            self._record_multi_head_attention(args, kwargs)
        elif function in SOFTMAX_FUNCTIONS:
            self._record_softmax(args, kwargs, output)
        return output

    @torch.no_grad()
    def _record_fused_attention(self, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        if len(args) < 3 or output.shape[:-3] != (1,):
            return
        query, key, _, *other_args = args
        key_count = key.shape[-2]
        if query.shape[:-1].numel() * key_count > MAX_ATTENTION_WEIGHTS:
            return
        # With the identity matrix as its values, attention returns its weights.
        identity = torch.eye(key_count, dtype=key.dtype, device=key.device).expand(*key.shape[:-1], -1)
        weights = F.scaled_dot_product_attention(query, key, identity.contiguous(), *other_args, **kwargs)
        self.attention_weights.append(weights[0].mean(0))

    @torch.no_grad()
    def _record_multi_head_attention(self, args: Any, kwargs: dict[str, Any]) -> None:
        query = args[0]  # (tokens, batch, channels)
        if query.shape[1:-1] != (1,):
            return
        kwargs = kwargs | {"need_weights": True, "average_attn_weights": True}
        _, weights = F.multi_head_attention_forward(*args, **kwargs)
        assert weights is not None
        self.attention_weights.append(weights[0])

    def _record_softmax(self, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        """Record a softmax over the last dimension of (1, heads, queries, keys)."""
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if output.shape[:-3] == (1,) and dim in (-1, 3):
            self.attention_weights.append(output.detach()[0].mean(0))
