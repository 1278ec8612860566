"""Compares askvit's preprocessing with that of timm and of transformers. It needs no network access.

python benchmarks/preprocessing.py timm PHOTO                      # every distinct config in timm's registry
python benchmarks/preprocessing.py transformers PHOTO [CLASS ...]  # every image-classification architecture

Each comparison uses PHOTO as a landscape, a portrait and at the model's input size, saved as PNG files. The exit
status is 1 if any input or logit differs.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image
from timm.data import create_transform, resolve_data_config
from torch import nn
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import askvit
from askvit.data.files import list_unlabelled_images
from askvit.errors import get_first_line
from askvit.models import Model, timm_models
from askvit.models.heads import reset_head
from askvit.models.transformers import NAME, build_from_config
from askvit.runtime.pixel_conversion import to_float

LOGIT_TOLERANCE = 1e-4  # relative to the largest logit
NUM_CLASSES = 5


def write_photos(photo, model, directory):
    _, height, width = model.metadata.preprocessing.shape
    paths = []
    for size in ((641, 427), (375, 500), (width, height)):
        paths.append(directory / f"{size[0]}x{size[1]}.png")
        photo.resize(size).save(paths[-1], compress_level=0)
    return paths


def read_photo(path, model):
    return to_float(list_unlabelled_images([path]).read(model.metadata.preprocessing))


def compare_timm(photo, directory):
    names_by_config = {}
    names = [*timm.list_models(), *timm.list_pretrained()]
    for name in names:
        if config := timm.models.get_pretrained_cfg(name):
            names_by_config.setdefault(repr(resolve_data_config(pretrained_cfg=config.to_dict())), name)
    differences = []
    for name in names_by_config.values():
        with torch.device("meta"):
            meta_model = timm_models.build_model(name, {})
        model = Model(nn.Identity(), meta_model.metadata)
        data_config = resolve_data_config(model=meta_model.network)
        transform = create_transform(**data_config)
        gray_level = 1 / 255 / torch.tensor(data_config["std"]).view(-1, 1, 1)
        for path in write_photos(photo, model, directory):
            error = model.normalise(read_photo(path, model)) - transform(Image.open(path))
            differences.append(float((error / gray_level).abs().max()))
            if differences[-1] > 1:
                print(f"{name}, {path.name}: differs by {differences[-1]:.1f} gray levels")
    print(f"{len(names_by_config)} distinct configs; largest difference: {max(differences):.2g} gray levels")
    return max(differences) <= 1


def shrink_config(config, image_size):
    if hasattr(config, "image_size"):
        needs_pair = isinstance(config.image_size, list | tuple) and isinstance(image_size, int)
        config.image_size = [image_size] * 2 if needs_pair else image_size
    for name in ("num_hidden_layers", "num_self_attends_per_block", "num_blocks", "num_cross_attention_heads"):
        if isinstance(vars(config).get(name), int):
            setattr(config, name, 1)
    if "depths" in vars(config):
        config.depths = [min(depth, 2) for depth in config.depths]
    if hasattr(config, "stage_names"):
        config.out_features = config.stage_names[1:2]  # the default names a layer that has been removed
    for name in config.sub_configs:
        if sub_config := getattr(config, name):
            shrink_config(sub_config, image_size)


def save_small_model(model_type, class_name, photo, directory):
    """Save a randomly initialized model with the default processor of its type."""
    config = transformers.AutoConfig.for_model(model_type, num_labels=NUM_CLASSES)
    if model_type == "timm_wrapper":
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
        return
    if model_type == "shieldgemma2":
        raise ValueError("it contains a language model of billions of parameters, and takes text too")
    processor_names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {"torchvision": "ViTImageProcessor"})
    processor = getattr(transformers, processor_names.get("torchvision") or processor_names["pil"])()
    if model_type == "donut-swin":  # its default is 2560 x 1920
        processor = type(processor)(size={"height": 224, "width": 224})
    if model_type == "imagegpt":
        processor = type(processor)(clusters=torch.rand(512, 3).tolist(), size={"height": 32, "width": 32})
    pixel_values = processor(photo, return_tensors="pt").get("pixel_values")
    if pixel_values is not None and pixel_values.ndim == 4:
        height, width = pixel_values.shape[2:]
        shrink_config(config, height if height == width else [height, width])
    else:
        shrink_config(config, 32)
    network = getattr(transformers, class_name)(config)
    if pixel_values is not None and pixel_values.ndim == 4:
        calibrate_batch_norm(network, pixel_values)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)


@torch.no_grad()
def calibrate_batch_norm(network, pixel_values):
    """With initial statistics, the logits of deep convolutional networks hardly depend on the input."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for layer in layers:
        layer.momentum = 1
        nn.init.ones_(layer.weight)
    if layers:
        network.train()(torch.cat([pixel_values, pixel_values.flip(1), pixel_values.flip(2)]))


@torch.no_grad()
def compare_architecture(model_type, class_name, photo, directory):
    """Return the outcome and its details."""
    try:
        save_small_model(model_type, class_name, photo, directory)
    except Exception as error:
        return "not built", get_first_line(error)
    try:
        model = askvit.load(f"hf:{directory}")
    except askvit.InputError as error:
        return "refused", str(error).replace(str(directory), "MODEL")
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    network = getattr(transformers, class_name).from_pretrained(directory)
    errors = []
    for path in write_photos(photo, model, directory):
        expected_input = processor(Image.open(path), return_tensors="pt")["pixel_values"]
        expected = network(expected_input)[0]
        images = read_photo(path, model)
        errors.append(float((model(images) - expected).abs().max() / expected.abs().max().clamp_min(1e-30)))
        if not torch.allclose(model.normalise(images), expected_input, atol=1e-4):
            return "DIFFERENT", f"the input for {path.name} differs"
    if not max(errors) <= LOGIT_TOLERANCE:
        return "DIFFERENT", f"relative error {max(errors):.1e}"

    reset_head(model.network, 2)
    if model(images).shape != (1, 2):
        return "DIFFERENT", "the head was not replaced"
    if model.metadata.architecture["name"] == NAME:
        rebuilt_network = build_from_config(model.metadata.architecture["options"]["config"])
        reset_head(rebuilt_network, 2)
        rebuilt_network.load_state_dict(model.network.state_dict())
        if not torch.allclose(Model(rebuilt_network, model.metadata).eval()(images), model(images), atol=1e-5):
            return "DIFFERENT", "the network of a fine-tuned run is rebuilt differently"
    return "equal", f"relative error {max(errors):.1e}"


def compare_transformers(photo, selected_names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = Counter()
    for model_type, class_names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items():
        for class_name in [class_names] if isinstance(class_names, str) else class_names:
            if selected_names and class_name not in selected_names:
                continue
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as directory:
                outcome, details = compare_architecture(model_type, class_name, photo, Path(directory))
            outcomes[outcome] += 1
            print(f"{class_name}: {outcome} ({details})", flush=True)
    print(dict(outcomes))
    return not outcomes["DIFFERENT"]


def main():
    library, photo_path, *class_names = sys.argv[1:]
    photo = Image.open(photo_path).convert("RGB")
    if library == "transformers":
        return compare_transformers(photo, class_names)
    with tempfile.TemporaryDirectory() as directory:
        return compare_timm(photo, Path(directory))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
