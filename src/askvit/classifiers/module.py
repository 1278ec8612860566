"""The classifier for an `nn.Module`."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from askvit.classifiers.batching import BatchSizeLimit, TensorFunction, run_in_batches
from askvit.classifiers.counting import PassCounter
from askvit.classifiers.cpu_kernels import CpuKernelOverrides
from askvit.classifiers.eot import EOT_SAMPLES, compute_mean_logits, is_stochastic
from askvit.classifiers.optimize import optimize_classifier
from askvit.classifiers.outputs import are_probabilities, extract_logits, invert_softmax, select_classes
from askvit.classifiers.protocols import LossFunction
from askvit.runtime.pixel_conversion import to_float


@dataclass(frozen=True)
class ModuleClassifier:
    """Implements `GradientClassifier`. The caller puts `module` in eval mode, as `wrap_classifier` does.

    Variants are made with `dataclasses.replace`, and share `pass_counter` and `batch_size_limit`.
    """

    module: nn.Module
    device: torch.device
    dtype: torch.dtype = torch.float32
    batch_size: int = 256

    # Properties of the module, which `wrap_classifier` measures.
    num_classes: int = 0
    activation_count: int = 0  # the number of values that the layers output for one image
    is_differentiable: bool = True
    is_stochastic: bool = False  # whether it gives different outputs for the same image
    returns_labels: bool = False  # whether its logits are one-hot rows, which say nothing about margins

    # How one pass is computed.
    bf16: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    is_training: bool = False  # whether the module is being trained, as opposed to a frozen copy

    # How its output becomes logits.
    returns_probabilities: bool = False  # whether the module ends in a softmax
    eot_samples: int = 1
    class_indices: list[int] | None = None  # the subset of outputs to keep

    # Mutable state.
    pass_counter: PassCounter = field(default_factory=PassCounter)
    batch_size_limit: BatchSizeLimit = field(default_factory=BatchSizeLimit)

    def to_device(self, images: Tensor) -> Tensor:
        return to_float(images.to(self.device)).to(self.dtype)

    def forward(self, images: Tensor) -> Tensor:
        self.pass_counter.forward += len(images) * self.eot_samples
        return compute_mean_logits(self._run_module, images, self.eot_samples)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        def compute_batch(batch: Tensor) -> tuple[Tensor]:
            return (compute_mean_logits(self._run_module, batch, self.eot_samples),)

        (logits,) = self._run_in_batches(compute_batch, images)
        return logits

    @torch.enable_grad()
    def compute_gradient(self, images: Tensor, loss: LossFunction, *loss_arguments: Tensor) -> tuple[Tensor, Tensor]:
        def compute_batch(batch: Tensor, *batch_arguments: Tensor) -> tuple[Tensor, Tensor]:
            batch = batch.detach().requires_grad_()
            logits = compute_mean_logits(self._run_module, batch, self.eot_samples)
            gradient = _differentiate_losses(loss(logits, *batch_arguments), batch)
            return logits.detach(), gradient

        logits, gradient = self._run_in_batches(compute_batch, images, *loss_arguments)
        self.pass_counter.backward += gradient.shape[:-3].numel() * self.eot_samples
        return logits, gradient

    def adapt_to_outputs(self, sample_images: Tensor, eot_samples: int | None = None) -> ModuleClassifier:
        """Return a variant that inverts a final softmax and applies EOT, if `sample_images` show the need."""
        uncounted = replace(self, pass_counter=PassCounter())
        scores = uncounted.compute_logits(sample_images)
        has_random_outputs = is_stochastic(uncounted.compute_logits, sample_images, scores)
        eot_samples = (eot_samples or EOT_SAMPLES) if has_random_outputs else 1
        # An exported graph with a fixed batch size pads smaller batches, so they would save neither time nor memory.
        min_batch_size = max(getattr(module, "padded_batch_size", 1) for module in self.module.modules())
        return replace(
            self,
            returns_probabilities=are_probabilities(scores) and not self.returns_labels,
            is_stochastic=has_random_outputs,
            eot_samples=eot_samples,
            batch_size=max(self.batch_size // eot_samples, min_batch_size),
        )

    def optimize_for_attack(self, sample_images: Tensor, bf16: bool) -> ModuleClassifier:
        """Return the fastest variant that gives the same logits on `sample_images`. It shares `pass_counter`."""
        return optimize_classifier(self, sample_images, allow_bf16=bf16)

    def _run_module(self, images: Tensor) -> Tensor:
        """Return the logits of one pass. `images` are cloned, since some modules modify their input in place."""
        # For a frozen fp32 copy, intercepting every call costs more than the overrides save.
        benefits_from_overrides = self.bf16 or (self.is_training and self.memory_format == torch.channels_last)
        # The autocast cache lasts until the outermost autocast exits, so it would hold stale weights during training.
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False),
            CpuKernelOverrides() if benefits_from_overrides and self.device.type == "cpu" else nullcontext(),
        ):
            output = self.module(images.clone(memory_format=self.memory_format))
            logits = extract_logits(output, len(images)).to(self.dtype)
        if self.returns_probabilities:
            logits = invert_softmax(logits)
        return select_classes(logits, self.class_indices)

    def _run_in_batches(self, function: TensorFunction, *tensors: Tensor) -> list[Tensor]:
        """Apply `function` in batches and count the forward passes."""
        outputs = run_in_batches(function, tensors, self.batch_size, self.batch_size_limit)
        self.pass_counter.forward += len(tensors[0]) * self.eot_samples
        return outputs


def _differentiate_losses(losses: Tensor, images: Tensor) -> Tensor:
    """Return the gradient (N, C, H, W) of `losses` (N,), or (N, K, C, H, W) of (N, K), with 0 for non-finite values."""
    totals = losses.view(len(images), -1).sum(0)
    gradients = []
    for number, total in enumerate(totals, 1):
        (gradient,) = torch.autograd.grad(total, images, retain_graph=number < len(totals))
        gradients.append(gradient.contiguous())
    if losses.ndim == 2:
        return torch.stack(gradients, dim=1).nan_to_num_(0, 0, 0)
    return gradients[0].nan_to_num_(0, 0, 0)
