import pytest
import torch

from askvit.runtime.precision import use_full_precision

CPU = torch.device("cpu")


@pytest.fixture
def bf16_matmul():
    matmul = torch.backends.mkldnn.matmul
    matmul.fp32_precision = "bf16"
    yield matmul
    matmul.fp32_precision = "none"


@pytest.fixture
def enable_legacy_tf32():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_reduced_matmul_precision_is_disabled_and_restored(bf16_matmul):
    with use_full_precision(CPU):
        assert bf16_matmul.fp32_precision == "ieee"

    assert bf16_matmul.fp32_precision == "bf16"


@pytest.mark.usefixtures("enable_legacy_tf32")
def test_legacy_tf32_flags_are_disabled_and_restored():
    with use_full_precision(CPU):
        assert not torch.backends.cuda.matmul.allow_tf32
        assert not torch.backends.cudnn.allow_tf32
        assert torch.backends.cudnn.rnn.fp32_precision == "ieee"

    assert torch.get_float32_matmul_precision() == "medium"
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32
