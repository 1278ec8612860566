"""The networks of both papers and their baselines. Importing this package registers them with timm."""

from askvit.models.architectures import ask_vit, cifar_resnet, pyramid_tnt, resnet_se_vit, t2t_vit
from askvit.models.loading import create_model, load
from askvit.models.metadata import Model, ModelMetadata

__all__ = [
    "Model",
    "ModelMetadata",
    "ask_vit",
    "cifar_resnet",
    "create_model",
    "load",
    "pyramid_tnt",
    "resnet_se_vit",
    "t2t_vit",
]
