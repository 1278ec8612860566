"""The classification head of a network."""

from torch import nn

from askvit.models.architectures.network import Network


class MissingHead(nn.Identity):
    """Replaces a Linear head for which a pretrained backbone has no weights, until `reset_head` adds one."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features


def reset_head(network: nn.Module, classes: int) -> None:
    """Give `network` a randomly initialized head with `classes` outputs.

    askvit's and timm's networks replace their own. In any other it is assumed to be the last Linear layer, so the
    caller must check the outputs.
    """
    if reset_classifier := getattr(network, "reset_classifier", None):
        device = next(network.parameters()).device
        reset_classifier(classes)
        network.to(device)
        return
    for name, layer in (_find_missing_heads(network) or find_head_layers(network)).items():
        reference = next(layer.parameters(), next(network.parameters()))
        network.set_submodule(name, nn.Linear(layer.in_features, classes).to(reference))


def remove_head(network: nn.Module) -> None:
    """Make `network`, which ends in a Linear layer, return that layer's input."""
    for name, layer in find_head_layers(network).items():
        network.set_submodule(name, MissingHead(layer.in_features))


def is_headless(network: nn.Module) -> bool:
    """Whether `network` returns features: after `remove_head`, or as timm's and askvit's do with `num_classes=0`."""
    if _find_missing_heads(network):
        return True
    if not isinstance(network, Network) and not type(network).__module__.startswith("timm."):
        return False
    if hasattr(network, "feature_info") and not hasattr(network, "get_classifier"):  # features_only=True
        return True
    try:
        classifiers = network.get_classifier()  # type: ignore[operator]
    except AttributeError:  # the user has replaced the whole head
        return False
    if not isinstance(classifiers, tuple):
        classifiers = (classifiers,)
    return isinstance(classifiers[0], nn.Identity)


def find_head_layers(network: nn.Module) -> dict[str, nn.Linear]:
    """Return the last Linear layer of `network` by its name, with any layer whose logits are averaged with its own."""
    layers = {name: layer for name, layer in network.named_modules() if name and isinstance(layer, nn.Linear)}
    if not layers:
        return {}
    last_name, last_layer = list(layers.items())[-1]
    head_layers = {last_name: last_layer}
    # The distilled models of transformers average two heads, both outside the base model.
    base_prefix = f"{getattr(network, 'base_model_prefix', '')}."
    if any(name.startswith(base_prefix) for name in layers):
        for name, layer in layers.items():
            if not name.startswith(base_prefix) and layer.weight.shape == last_layer.weight.shape:
                head_layers[name] = layer
    return head_layers


def _find_missing_heads(network: nn.Module) -> dict[str, MissingHead]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, MissingHead)}
