"""`askvit.explain`."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from askvit.attacks.base import Attack
from askvit.attacks.registry import AttackSpec, resolve_attacks
from askvit.attacks.runner import AttackRunner
from askvit.classifiers import wordnet
from askvit.classifiers.module import ModuleClassifier
from askvit.data.arrays import from_arrays
from askvit.data.dataset import ImageSet
from askvit.data.files import list_unlabelled_images
from askvit.errors import InputError, format_items, format_option, require_choice
from askvit.explanation.trace import record_trace
from askvit.explanation.views import VIEWS
from askvit.models.loading import ModelSource
from askvit.options import ThreatOptions
from askvit.pipeline.model_loading import open_trained_model
from askvit.pipeline.setup import load_sample, open_classifier, prepare_model
from askvit.report.figure import FORMATS, Explanation, PanelRow, write_figure
from askvit.runtime.precision import should_use_bf16
from askvit.storage.serialization import require_new_path
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import make_threat_model

type ImageInput = str | PathLike[str] | Tensor


def explain(
    model: ModelSource | Sequence[ModelSource],
    image: ImageInput,
    *,
    views: str | Sequence[str] | None = None,
    block: int = -1,
    attack: AttackSpec | None = None,
    adversarial: ImageInput | None = None,
    out: str | PathLike[str] | None = None,
    **options: Any,
) -> list[Explanation]:
    """Visualize a model's attention and feature maps on an image and on an adversarial example of it.

    Args:
        model: A model as `askvit.load` takes it, or a list of models.
        image: An image file, or a tensor (C, H, W) in [0, 1].
        views: Any of "attention", "features", "cam", "block", "branches" and "projection", in a sequence or
            separated by commas. By default, all that apply to the model.
        block: The block that "attention", "block" and "projection" show, counted from 1 or backwards from -1.
        attack: The attack that generates the example on each model. By default "pgd" under a norm, and otherwise
            "verdict". With `eps=0` there is no example.
        adversarial: An example to show for every model, instead of running `attack`.
        out: A new .png, .pdf or .svg file for the figure. By default, nothing is written.
        **options: The fields of `askvit.options.ThreatOptions`, such as `eps`.

    Returns:
        One `Explanation` for each model.

    Raises:
        InputError: If an argument is invalid, `out` exists, or none of `views` applies to any model.
    """
    settings = ThreatOptions(**options)
    view_names = _resolve_views(views)
    output_path = None
    if out is not None:
        output_path = Path(out).expanduser()
        require_choice("figure format", output_path.suffix.lower(), FORMATS)
        require_new_path(output_path)

    clean_set = _load_single_image("image", image)
    adversarial_set = None
    if adversarial is not None:
        # An adversarial example is already a model input, and must not be cropped again.
        adversarial_set = replace(_load_single_image("adversarial", adversarial), is_preprocessed=True)

    sources = model if isinstance(model, list | tuple) else [model]
    explanations = [
        _explain_model(source, clean_set, adversarial_set, view_names, block, attack, settings) for source in sources
    ]
    if not any(explanation.clean.panels for explanation in explanations):
        raise InputError(
            f"The model has none of the layers that these views show: {format_items(view_names, len(VIEWS))}."
        )
    if output_path:
        write_figure(output_path, explanations)
    return explanations


def _resolve_views(views: str | Sequence[str] | None) -> list[str]:
    if isinstance(views, str):
        views = views.split(",")
    view_names = [name.strip().lower() for name in views or VIEWS]
    for name in view_names:
        require_choice("view", name, VIEWS)
    return view_names


def _load_single_image(parameter_name: str, image: ImageInput) -> ImageSet:
    if isinstance(image, str | PathLike):
        images = list_unlabelled_images([Path(image).expanduser()])
    else:
        images = from_arrays("the given image", image[None], torch.zeros(1, dtype=torch.long))
    if len(images) != 1:
        raise InputError(f"{parameter_name} must be one image, but {image} contains {len(images):,}.")
    return images


def _explain_model(
    source: Any,
    clean_set: ImageSet,
    adversarial_set: ImageSet | None,
    view_names: list[str],
    block: int,
    attack_spec: AttackSpec | None,
    options: ThreatOptions,
) -> Explanation:
    model, preprocessing = prepare_model(source, clean_set, options, loaded_model=open_trained_model(source, options))
    threat = make_threat_model(
        options.eps, options.norm, model.metadata.threat, threat=options.threat, shape=preprocessing.shape
    )
    with open_classifier(model, clean_set, preprocessing, seed=options.seed) as classifier:

        def make_panel_row(title: str, image: Tensor) -> PanelRow:
            return _make_panel_row(classifier, image, title, model.metadata.class_names, view_names, block)

        clean_image = load_sample(classifier, clean_set, preprocessing)
        adversarial_row = None
        if adversarial_set is not None:
            adversarial_row = make_panel_row("Adversarial", load_sample(classifier, adversarial_set, preprocessing))
        elif threat.eps:
            attack = _resolve_single_attack(attack_spec, threat)
            adversarial_image = _generate_example(classifier, clean_image, attack, threat, options)
            adversarial_row = make_panel_row(f"{attack.name} at {threat}", adversarial_image)
        return Explanation(model.metadata.name, make_panel_row("Clean", clean_image), adversarial_row)


def _resolve_single_attack(attack_spec: AttackSpec | None, threat: ThreatModel) -> Attack:
    attacks = resolve_attacks(attack_spec, default="pgd" if threat.is_norm else "verdict")
    if len(attacks) > 1:
        raise InputError(f"{format_option('attack', attack_spec)} names {len(attacks)} attacks. Pass one attack.")
    return attacks[0]


def _generate_example(
    classifier: ModuleClassifier, image: Tensor, attack: Attack, threat: ThreatModel, options: ThreatOptions
) -> Tensor:
    """Attack the model's own prediction on `image` (1, C, H, W), without early stopping."""
    use_bf16 = should_use_bf16(options.precision, classifier.device)
    runner = AttackRunner(classifier, threat, options.seed, use_bf16)
    runner.check_compatibility(attack, targeted=False, direct=True)
    predicted_labels = classifier.compute_logits(image).argmax(1)
    return runner.run(attack, image, predicted_labels, 0, stop_early=False).adversarial_images


def _make_panel_row(
    classifier: ModuleClassifier,
    image: Tensor,
    title: str,
    class_names: Sequence[str] | None,
    view_names: list[str],
    block: int,
) -> PanelRow:
    """Return the panels of `view_names` for `image` (1, C, H, W), captioned with the prediction."""
    trace = record_trace(classifier, image)
    panels = {}
    for view_name in view_names:
        for panel in VIEWS[view_name](trace, block):
            panels[panel.title] = replace(panel, values=panel.values.float().cpu())
    probability, class_index = trace.logits.detach().softmax(0).max(0)
    caption = f"{title}: {_get_display_name(int(class_index), class_names)}, {probability:.0%}"
    return PanelRow(image[0].cpu(), caption, panels)


def _get_display_name(class_index: int, class_names: Sequence[str] | None) -> str:
    """Return the class's name, or its first synonym if the name is a WordNet ID."""
    if not class_names:
        return str(class_index)
    class_name = class_names[class_index]
    synonyms = wordnet.get_imagenet_classes().get(class_name, "")
    return synonyms.split(",")[0] or class_name
