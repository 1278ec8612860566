import pytest
import torch
from helpers import make_cnn
from torch import nn

import askvit
from askvit.attacks import losses
from askvit.classifiers.wrapping import wrap_classifier


class UnfusableModel(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 3)
        self.batch_norm = nn.BatchNorm2d(32)
        self.batch_norm.running_var.fill_(9)
        self.head = head

    def forward(self, images):
        features = self.conv(images)
        return self.head(features, self.batch_norm(features))[:, :5]


def reuse_conv_output(features, normalized):
    return (features + normalized).mean((2, 3))


def require_contiguous_memory(features, normalized):
    return normalized.view(len(normalized), -1)


def test_batch_norm_layers_are_fused():
    model, (images, _) = make_cnn()

    with wrap_classifier(model, images) as reference:
        optimized = reference.optimize_for_attack(images[:4], bf16=False)

    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in optimized.module.modules())


def test_optimized_copy_computes_same_logits_and_gradient():
    model, (images, labels) = make_cnn()

    with wrap_classifier(model, images) as reference:
        optimized = reference.optimize_for_attack(images[:4], bf16=False)
        expected = reference.compute_gradient(images, losses.log_odds_loss, labels)
        actual = optimized.compute_gradient(images, losses.log_odds_loss, labels)

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", [reuse_conv_output, require_contiguous_memory])
def test_unfusable_model_keeps_its_logits(head):
    images = torch.rand(4, 3, 16, 16)

    with wrap_classifier(UnfusableModel(head), images) as reference:
        optimized = reference.optimize_for_attack(images, bf16=False)

        torch.testing.assert_close(optimized.compute_logits(images), reference.compute_logits(images))


def test_bf16_is_used_if_logits_agree():
    model, (images, _) = make_cnn(count=100)

    with wrap_classifier(model, images) as reference:
        assert reference.optimize_for_attack(images[:4], bf16=True).bf16


def test_bf16_search_is_as_strong_as_fp32_search():
    model, (images, labels) = make_cnn(count=100)
    data = (images[:50], labels[:50])

    fp32_result = askvit.evaluate(model, data, eps=0.005, precision="fp32")
    bf16_result = askvit.evaluate(model, data, eps=0.005, precision="bf16")

    assert 0.2 < fp32_result.robust_accuracy < 0.9
    assert (fp32_result.robust != bf16_result.robust).sum() <= 2
