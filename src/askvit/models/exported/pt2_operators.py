"""The allow-list of the functions that a .pt2 file may call: arithmetic on tensors and on their sizes.

It leaves out whatever reads or writes files (`from_file`, `save`), prints, replaces a storage (`set_`, `resize_`), or
trusts indices and strides without checking them (backward, sparse and nested kernels, `_reshape_alias`).
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from askvit.errors import InputError

ATEN_PREFIX = "torch.ops.aten."
# Any operator with one of these tags is allowed too.
ATEN_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}
ATEN_GROUPS = {
    "layers": """
        conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d linear bilinear embedding
        batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training instance_norm
        layer_norm native_layer_norm group_norm native_group_norm rms_norm dropout feature_dropout alpha_dropout
        _convolution feature_alpha_dropout native_dropout scaled_dot_product_attention lstm gru rnn_tanh rnn_relu
        _weight_norm
    """,
    "activations": """
        relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish glu hardtanh hardsigmoid hardswish hardshrink
        softshrink softplus threshold log_sigmoid softmax _softmax _safe_softmax log_softmax _log_softmax
    """,
    "pooling and resampling": """
        avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool1d max_pool2d max_pool3d max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d
        upsample_nearest2d _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_bicubic2d _upsample_bicubic2d_aa grid_sampler grid_sampler_2d affine_grid_generator pixel_shuffle
        pixel_unshuffle channel_shuffle im2col col2im pad constant_pad_nd reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d reflection_pad3d replication_pad3d upsample_trilinear3d
    """,
    "linear algebra": """
        matmul mm bmm mv dot outer addmm baddbmm einsum tensordot cdist _cdist_forward cosine_similarity
        linalg_vector_norm linalg_norm linalg_matrix_norm norm fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2
        fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift fft_ifftshift _fft_r2c _fft_c2r
        _fft_c2c complex polar real imag view_as_real view_as_complex
    """,
    "arithmetic": """
        floor_divide true_divide divide multiply subtract negative absolute fix square greater greater_equal less abs eq
        ne lt le gt ge copysign heaviside xlogy less_equal not_equal isclose __and__ __or__ __xor__ __iand__ __ior__
        __lshift__ __rshift__ where masked_fill fake_quantize_per_tensor_affine fake_quantize_per_channel_affine sum
        mean var std var_mean std_mean max min median quantile mode logsumexp cumsum cumprod diff sort argsort topk
        kthvalue bucketize one_hot
    """,
    "shapes": """
        view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t mT numpy_T
        swapaxes swapdims movedim moveaxis expand expand_as broadcast_to broadcast_tensors as_strided unfold diagonal
        alias contiguous clone detach lift_fresh_copy repeat repeat_interleave tile flip roll rot90 tril triu cat concat
        concatenate stack hstack vstack split split_with_sizes tensor_split chunk unbind meshgrid sym_size sym_numel
        sym_stride sym_storage_offset ravel unsafe_split unsafe_chunk
    """,
    "indexing": """
        slice select narrow index index_select index_put index_add index_copy index_fill gather take_along_dim scatter
        scatter_add scatter_reduce slice_scatter select_scatter masked_select nonzero copy fill zero masked_scatter
        _unsafe_index
    """,
    "creation and casts": """
        to _to_copy type_as item _local_scalar_dense scalar_tensor arange linspace eye zeros zeros_like new_zeros ones
        ones_like new_ones full full_like new_full empty empty_like new_empty empty_strided rand rand_like randn
        randn_like randint randint_like randperm bernoulli normal uniform _assert_scalar
    """,
}
ATEN_NAMES = {name for group in ATEN_GROUPS.values() for name in group.split()}
# These return nothing, and check only what the conversion to float32 or another device may change.
IGNORED_NAMES = ("_assert_tensor_metadata", "_assert_async", "sym_constrain_range", "sym_constrain_range_for_size")
# `reshape` accepts the channels-last tensors of the optimized copy. The CPU's kernel overrides look for the others.
ATEN_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "view.default": torch.ops.aten.reshape.default,
    "_unsafe_view.default": torch.ops.aten.reshape.default,
    "gelu.default": F.gelu,
    "scaled_dot_product_attention.default": F.scaled_dot_product_attention,
}


def compute_power(base: float, exponent: float) -> float:
    """`operator.pow` for sizes. It overflows instead of computing an integer of unbounded length."""
    return type(base + exponent)(math.pow(base, exponent))


_OPERATOR_NAMES = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _OPERATOR_NAMES.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("not", "int", "float", "ite", "max", "min")},
    "_operator.pow": compute_power,
    "torch.sym_sqrt": math.sqrt,
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
}


def get_aten_name(target: str) -> str | None:
    """Return "add" for "torch.ops.aten.add.Tensor", or None for a `target` outside ATen."""
    if not target.startswith(ATEN_PREFIX):
        return None
    return target.removeprefix(ATEN_PREFIX).partition(".")[0]


def resolve_aten_operator(target: str) -> Callable[..., Any]:
    """Return the operator that `target` names, such as "torch.ops.aten.add.Tensor".

    Raises:
        InputError: If it is not on the allow-list.
    """
    name = get_aten_name(target) or ""
    qualified_name = target.removeprefix(ATEN_PREFIX)
    packet = getattr(torch.ops.aten, name, None)
    overload = getattr(packet, qualified_name.removeprefix(f"{name}."), None)
    if isinstance(overload, torch._ops.OpOverload):
        is_listed = name in ATEN_NAMES or name.removesuffix("_") in ATEN_NAMES  # the suffix of in-place variants
        has_allowed_tag = "backward" not in name and not ATEN_TAGS.isdisjoint(overload.tags)
        if is_listed or has_allowed_tag:
            return ATEN_EQUIVALENTS.get(qualified_name, overload)
    raise InputError(
        f"it calls {target!r}, which is not among the tensor operations that are known to be safe. If you trust the "
        "file, pass torch.export.load(path).module() as the model, in Python or from a file.py:function."
    )
