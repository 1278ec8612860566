"""The network under training, its exponential moving average (EMA), and one training step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from askvit.classifiers.module import ModuleClassifier
from askvit.models.architectures.network import Network
from askvit.models.weights import StateDict, copy_state
from askvit.options import Recipe
from askvit.runtime.distributed import DistributedContext
from askvit.runtime.precision import has_native_bf16
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import broadcast_per_sample
from askvit.training.augment import augment_batch, mix_batch
from askvit.training.awp import perturb_weights
from askvit.training.batches import TrainBatch
from askvit.training.methods.base import make_method
from askvit.training.optimizer import Optimizer
from askvit.training.user_functions import UserFunctions

BATCH_NORM_BATCH_COUNT = 8  # for estimating the BatchNorm statistics of the EMA weights


class Trainer:
    """Updates `network`, the part of the classifier's module that is stored.

    Attributes:
        eager_classifier: Never compiled.
        classifier: Compiled after `compile_model`. Attacks run on it.
        ddp_classifier: `classifier` inside DDP after `wrap_ddp`. Only the training loss runs on it.
        ema_state: The EMA of the network's state dict, or empty if the recipe has none.
    """

    def __init__(
        self,
        classifier: ModuleClassifier,
        network: nn.Module,
        recipe: Recipe,
        distributed: DistributedContext,
        accumulate: int,
        functions: UserFunctions | None = None,
    ) -> None:
        self.functions = functions or UserFunctions()
        self.eager_classifier = classifier
        self.classifier = classifier
        self.ddp_classifier = classifier
        self.network = network
        self.distributed = distributed
        self.accumulate = accumulate
        bf16 = has_native_bf16(classifier.device)
        self.optimizer = Optimizer(network, classifier.num_classes, recipe.optimiser, recipe.weight_decay, bf16)
        self.ema_state: StateDict = {}
        if recipe.ema:
            self.ema_state = {key: value.clone() for key, value in network.state_dict().items()}
        self._buffer_backups: list[tuple[Tensor, Tensor]] = []  # each buffer, and its value before the last batch

    @property
    def is_compiled(self) -> bool:
        return self.classifier is not self.eager_classifier

    def compile_model(self, batch: TrainBatch, threats: Sequence[ThreatModel], recipe: Recipe) -> None:
        """Apply `torch.compile`, and trigger compilation with `batch`. The network's state is unchanged.

        If compilation fails, its exception propagates and the trainer stays in eager mode.
        """
        initial_state = copy_state(self.network)
        try:
            compiled_module: Any = torch.compile(self.eager_classifier.module)
            self.classifier = replace(self.eager_classifier, module=compiled_module)
            self.ddp_classifier = self.classifier
            self._compute_gradients(batch, threats, recipe)
        except Exception:
            self.classifier = self.eager_classifier
            self.ddp_classifier = self.eager_classifier
            raise
        finally:
            self.network.load_state_dict(initial_state)

    def wrap_ddp(self) -> None:
        """Average gradients over the processes. After this call, every process must take every step."""
        if self.distributed.world_size > 1:
            uses_all_parameters = isinstance(self.network, Network)
            module = self.distributed.wrap_ddp(self.classifier.module, uses_all_parameters=uses_all_parameters)
            self.ddp_classifier = replace(self.classifier, module=module)

    def train_step(self, batch: TrainBatch, threats: Sequence[ThreatModel], recipe: Recipe, lr: float) -> float | None:
        """Return the mean loss; or None, with the model unchanged, if the loss or its gradient is not finite."""
        loss, gradient_norm = self.distributed.all_reduce_sum(*self._compute_gradients(batch, threats, recipe).tolist())
        if not math.isfinite(loss + gradient_norm):
            self._restore_buffers()
            return None
        self.optimizer.step(lr)
        return loss

    def update_ema(self, weight: float) -> None:
        """Move the EMA toward the current weights by the fraction `weight`."""
        for average, value in zip(self.ema_state.values(), self.network.state_dict().values(), strict=True):
            if value.is_floating_point():
                average.lerp_(value, weight)
            else:
                average.copy_(value)

    @contextmanager
    def use_ema_weights(
        self, batches: Iterable[TrainBatch], threats: Sequence[ThreatModel], recipe: Recipe
    ) -> Iterator[StateDict]:
        """Load and yield the state to validate and store, and restore the training state afterward.

        That is the EMA if there is one. It is the main process's, since BatchNorm statistics differ between processes.
        """
        training_state = copy_state(self.network)
        if self.ema_state:
            self.network.load_state_dict(self.ema_state)
        if self.ema_state and not recipe.freeze_batch_norm:
            self._estimate_batch_norm_statistics(batches, threats, recipe)
        validation_state = self.distributed.broadcast_object(copy_state(self.network))
        self.network.load_state_dict(validation_state)
        yield validation_state
        self.network.load_state_dict(training_state)

    def roll_back(self, state: StateDict) -> None:
        """Load `state` into the network and the EMA, and reset the optimizer."""
        self._load_weights(state, ema_state=state)
        self.optimizer.reset_state()

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "average": self.ema_state,
            "optimiser": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_weights(state["network"], ema_state=state["average"])
        self.optimizer.load_state_dict(state["optimiser"])

    def _load_weights(self, network_state: StateDict, ema_state: StateDict) -> None:
        self.network.load_state_dict(network_state)
        for key, average in self.ema_state.items():
            average.copy_(ema_state[key])

    def _get_batch_norm_layers(self) -> list[_BatchNorm]:
        return [layer for layer in self.network.modules() if isinstance(layer, _BatchNorm)]

    def _estimate_batch_norm_statistics(
        self, batches: Iterable[TrainBatch], threats: Sequence[ThreatModel], recipe: Recipe
    ) -> None:
        """Averaged weights have a smaller norm than the iterates, so averaged BatchNorm statistics do not match them.

        torch's `update_bn` is not used, since it also resets the statistics of a layer that the model keeps frozen.
        """
        momenta = {layer: layer.momentum for layer in self._get_batch_norm_layers()}
        microbatches: list[tuple[Tensor, ...]] = []
        if momenta:
            for batch in islice(batches, BATCH_NORM_BATCH_COUNT):
                microbatches += self._split_microbatches(*self._prepare_inputs(batch, threats, recipe))
        method = make_method(recipe, self.functions.loss)
        self.eager_classifier.module.train()
        for microbatch_number, microbatch in enumerate(microbatches, 1):
            for layer in momenta:
                layer.momentum = 1 / microbatch_number
            with torch.no_grad():
                method.compute_loss(self.eager_classifier, *microbatch)
        for layer, momentum in momenta.items():
            layer.momentum = momentum

    def _prepare_inputs(self, batch: TrainBatch, threats: Sequence[ThreatModel], recipe: Recipe) -> tuple[Tensor, ...]:
        """Return the augmented images (N, C, H, W) before and after the attack, and the labels for the loss."""
        batch = replace(batch, images=augment_batch(batch, recipe, self.functions.transform))
        images, labels = mix_batch(batch, recipe, self.classifier.num_classes)
        method = make_method(recipe)
        # Every batch has all threat models, so that BatchNorm's batch statistics match its running statistics.
        threat_indices = batch.get_global_indices() % len(threats)
        examples = images
        for threat_index, threat in enumerate(threats):
            is_assigned = threat_indices == threat_index
            threat_batch = replace(batch, images=images, is_original=batch.is_original & is_assigned)
            perturbed_images = method.perturb_batch(self.classifier, threat_batch, threat)
            examples = perturbed_images.where(broadcast_per_sample(is_assigned), examples)
        return images, examples, labels

    def _split_microbatches(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(tensor.tensor_split(self.accumulate) for tensor in tensors), strict=True)

    def _restore_buffers(self) -> None:
        for buffer, backup in self._buffer_backups:
            buffer.copy_(backup)

    def _compute_gradients(self, batch: TrainBatch, threats: Sequence[ThreatModel], recipe: Recipe) -> Tensor:
        """Fill the clipped `.grad`s. Return (2,): this process's part of the mean loss, and the gradient norm."""
        inputs = self._prepare_inputs(batch, threats, recipe)
        self._buffer_backups = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        self.ddp_classifier.module.train()
        if recipe.freeze_batch_norm:
            for layer in self._get_batch_norm_layers():
                layer.eval()
        loss = self._accumulate_gradients(recipe, batch.global_size, *inputs)
        if recipe.awp:
            self._restore_buffers()
            with perturb_weights(self.optimizer.parameters, recipe.awp):
                loss = self._accumulate_gradients(recipe, batch.global_size, *inputs)
        gradient_norm = nn.utils.clip_grad_norm_(self.network.parameters(), recipe.clip or torch.finfo().max)
        return torch.stack([loss, gradient_norm])

    def _accumulate_gradients(
        self, recipe: Recipe, global_size: int, images: Tensor, examples: Tensor, labels: Tensor
    ) -> Tensor:
        """Fill the `.grad`s, and return this process's part of the mean loss."""
        self.optimizer.zero_grad()
        method = make_method(recipe, self.functions.loss)
        total_loss = images.new_zeros(())
        for microbatch_number, microbatch in enumerate(self._split_microbatches(images, examples, labels), 1):
            with torch.enable_grad(), self._get_sync_context(is_last=microbatch_number == self.accumulate):
                loss = method.compute_loss(self.ddp_classifier, *microbatch) / global_size
                (loss * self.distributed.world_size).backward()  # DDP divides by the world size
            total_loss += loss.detach()
        return total_loss

    def _get_sync_context(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return a context in which DDP all-reduces gradients only for the last microbatch."""
        module = self.ddp_classifier.module
        if isinstance(module, nn.parallel.DistributedDataParallel) and not is_last:
            return module.no_sync()
        return nullcontext()
