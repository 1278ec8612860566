"""Selects the device, and recognizes its out-of-memory errors."""

import torch

from askvit.errors import InputError, format_option, get_first_line

# The CPU allocator raises a plain RuntimeError, which only its message identifies.
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def resolve_device(name: str | None = None) -> torch.device:
    """Return the device `name` with its index. The default is CUDA if it is available, otherwise the CPU.

    Raises:
        InputError: If no tensor can be allocated on that device.
    """
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # ImportError: the backend's module is not installed
        raise InputError(f"{format_option('device', name)} cannot be used: {get_first_line(error)}") from error


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(message in str(error).lower() for message in OUT_OF_MEMORY_MESSAGES)
