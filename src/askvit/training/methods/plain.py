"""Standard training, without an attack."""

from askvit.training.methods.base import TrainingMethod, register_method


@register_method("plain")
class PlainMethod(TrainingMethod):
    """Cross-entropy on the clean images."""

    is_adversarial = False
