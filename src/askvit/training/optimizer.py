"""Muon for the hidden matrices and convolutions with AdamW for the rest; or AdamW or Adam for all parameters.

The Muon of torch and that of timm always orthogonalize in bf16, which is many times slower on a CPU without it.
"""

from collections import defaultdict
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn

OPTIMIZER_NAMES = ("muon", "adamw", "adam")
NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)]
NEWTON_SCHULZ_STEPS = 5
MUON_MOMENTUM = 0.9
MUON_UPDATE_RMS = 0.2  # the root mean square of a typical AdamW update
MIN_MUON_DIMENSION = 32
ADAMW_LR_FRACTION = 2 / 3  # of Muon's learning rate


class Optimizer:
    def __init__(self, module: nn.Module, num_classes: int, name: str, weight_decay: float, bf16: bool) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.weight_decay = weight_decay
        self.orthogonalization_dtype = torch.bfloat16 if bf16 else torch.float32
        self.momenta: dict[Tensor, Tensor] = {}
        self.adam_lr_fraction = 1.0
        adam_betas = (0.9, 0.999)
        if name == "muon":
            for parameter in _select_muon_parameters(self.parameters, num_classes):
                self.momenta[parameter] = torch.zeros_like(parameter)
            self.adam_lr_fraction = ADAMW_LR_FRACTION
            adam_betas = (0.9, 0.95)

        adam_parameters = [parameter for parameter in self.parameters if parameter not in self.momenta]
        matrices = [parameter for parameter in adam_parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in adam_parameters if parameter.ndim <= 1]
        self.adam = torch.optim.Adam(
            [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}],
            betas=adam_betas,
            fused=True,
            decoupled_weight_decay=name != "adam",
        )

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = self.adam_lr_fraction * lr
        self.adam.step()
        parameters_by_shape = defaultdict(list)  # matrices of one shape are orthogonalized as a batch
        for parameter in self.momenta:
            if parameter.grad is not None:
                parameters_by_shape[_get_matrix_shape(parameter)].append(parameter)
        for shape, parameters in parameters_by_shape.items():
            self._apply_muon(parameters, lr, scale=MUON_UPDATE_RMS * max(shape) ** 0.5)

    def zero_grad(self) -> None:
        """Zero the gradients in place."""
        if gradients := [parameter.grad for parameter in self.parameters if parameter.grad is not None]:
            torch._foreach_zero_(gradients)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict()["state"], "momenta": list(self.momenta.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state["adam"]})
        for parameter, adam_state in self.adam.state.items():
            for name in ("exp_avg", "exp_avg_sq"):  # the fused step assumes the memory format of the parameter
                adam_state[name] = torch.empty_like(parameter).copy_(adam_state[name])
        for momentum, stored_momentum in zip(self.momenta.values(), state["momenta"], strict=True):
            momentum.copy_(stored_momentum)

    def reset_state(self) -> None:
        """Zero the momenta and Adam's state in place."""
        for momentum in self.momenta.values():
            momentum.zero_()
        for adam_state in self.adam.state.values():
            for tensor in adam_state.values():
                tensor.zero_()

    def _apply_muon(self, parameters: list[Any], lr: float, scale: float) -> None:
        """Update `parameters`, which flatten to matrices of one shape, by their orthogonalized Nesterov momenta."""
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.momenta[parameter] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        nesterov_momenta = torch._foreach_lerp(gradients, momenta, MUON_MOMENTUM)
        matrices = torch.stack([momentum.flatten(1) for momentum in nesterov_momenta])
        orthogonal_matrices = zeropower_via_newtonschulz(
            matrices, NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS, dtype=self.orthogonalization_dtype
        )
        flat_updates = orthogonal_matrices.to(matrices.dtype) * (lr * scale)
        updates = [update.reshape(parameter.shape) for update, parameter in zip(flat_updates, parameters, strict=True)]
        torch._foreach_mul_(parameters, 1 - lr * self.weight_decay)
        torch._foreach_sub_(parameters, updates)


def _select_muon_parameters(parameters: list[nn.Parameter], num_classes: int) -> list[nn.Parameter]:
    """Return the linear and convolution weights, without the narrow ones and the classification head."""
    head = next((weight for weight in reversed(parameters) if weight.ndim > 1 and len(weight) == num_classes), None)
    return [
        weight
        for weight in parameters
        if weight.ndim in (2, 4) and min(_get_matrix_shape(weight)) >= MIN_MUON_DIMENSION and weight is not head
    ]


def _get_matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight.shape[1:].numel()
