import pytest
import torch
from torch.nn import functional as F

from askvit.classifiers.cpu_kernels import CpuKernelOverrides


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(9) * 9}])
@pytest.mark.parametrize(("bf16", "tolerance"), [(True, 0.03), (False, 1e-5)])
@pytest.mark.parametrize(("size", "stride", "padding"), [((6, 6), 2, 2), ((5, 3), 1, (1, 2)), ((3, 3), 1, "same")])
def test_overrides_compute_same_outputs_and_gradients(options, bf16, tolerance, size, stride, padding):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(4, 8, 5, stride, padding, groups=4)
    inputs = torch.randn(2, 4, *size).contiguous(memory_format=torch.channels_last).requires_grad_()

    def compute_output_and_gradients():
        features = F.gelu(conv(inputs))
        tokens = (features + features.mean((2, 3), keepdim=True)).flatten(2).mT[:, None]
        output = F.scaled_dot_product_attention(3 * tokens, tokens.flip(2), tokens, **options).float()
        return output, *torch.autograd.grad(output.square().sum(), (inputs, conv.weight))

    expected_tensors = compute_output_and_gradients()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16), CpuKernelOverrides():
        actual_tensors = compute_output_and_gradients()

    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()
