"""Floating-point precision: when to use bf16, and how to enforce IEEE float32."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from askvit.errors import get_first_line, require_choice

logger = logging.getLogger(__name__)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def should_use_bf16(precision: str, device: torch.device) -> bool:
    require_choice("precision", precision, ("auto", "bf16", "fp32"))
    if precision == "auto":
        return has_native_bf16(device)
    return precision == "bf16"


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast and inference mode, and the TF32 or bf16 that kernels may use for float32."""
    backends: Any = torch.backends
    kernels = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    with ExitStack() as exit_stack, torch.autocast(device.type, enabled=False), torch.inference_mode(False):
        for kernel in kernels:
            exit_stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        _disable_legacy_tf32_flags(exit_stack)
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


def _disable_legacy_tf32_flags(exit_stack: ExitStack) -> None:
    """Make torch's legacy TF32 flags agree with `fp32_precision="ieee"` until `exit_stack` closes.

    Models and torch.compile read these flags, and reading one raises an error while it disagrees with
    `fp32_precision`. A flag that already disagrees cannot be restored, so it is left unchanged.
    """
    try:
        exit_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    except RuntimeError as error:
        logger.debug("float32_matmul_precision is left unchanged: %s", get_first_line(error))
    try:
        exit_stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
    except RuntimeError as error:
        logger.debug("cudnn.allow_tf32 is left unchanged: %s", get_first_line(error))
