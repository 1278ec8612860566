"""Tables 2 to 7 and figures 4 to 6 of the ASK-ViT paper. The numbers are its published accuracies, in percent."""

from collections.abc import Mapping

from askvit.studies.declaration import MIXED_TRAINING, PLAIN_TRAINING, FigureSpec, Options, Study, StudyVariant
from askvit.studies.model_specs import BASELINE_SPECS, make_ask_vit_spec

type Accuracies = tuple[float, ...]

WHITE_BOX_COLUMNS = ("cw", "di2fgsm", "mdi2fgsm", "imagenet_a", "imagenet_r")
PATCH_AUGMENTATION_OPTIONS = {"RC": "patch_crop", "GN": "patch_noise", "HF": "patch_flip"}
BASE_PLUS_SPEC = make_ask_vit_spec("base_plus")

ASK_VIT_ACCURACIES = {
    "tiny": (20.042, 22.833, 19.792, 14.773, 44.760),
    "tiny-plus": (26.219, 26.917, 26.417, 15.586, 45.267),
    "small": (26.020, 27.823, 26.344, 25.053, 46.853),
    "small-plus": (26.771, 28.385, 27.208, 26.667, 47.640),
    "base": (28.479, 27.094, 26.260, 28.480, 48.587),
    "base-plus": (30.104, 29.146, 28.885, 29.573, 48.867),
}
SK_VIT_ACCURACIES = {
    "tiny": (21.594, 21.771, 21.989, 13.613, 43.747),
    "tiny-plus": (26.754, 25.312, 25.167, 14.320, 43.940),
    "small": (27.869, 26.096, 24.352, 24.440, 46.533),
    "small-plus": (27.986, 27.103, 25.984, 25.613, 47.587),
    "base": (28.542, 26.012, 26.986, 27.467, 47.734),
    "base-plus": (28.677, 28.417, 27.375, 28.720, 48.693),
}
BASELINE_ACCURACIES = {
    "TNT-S": (11.066, 11.245, 12.464, 23.160, 44.067),
    "TNT-B": (13.562, 11.914, 13.596, 25.587, 46.173),
    "ConViT-Ti": (11.562, 8.152, 9.826, 8.373, 36.037),
    "ConViT-S": (12.179, 10.654, 10.288, 23.987, 43.303),
    "ConViT-B": (11.129, 13.868, 12.568, 28.334, 47.073),
    "T2T-ViT-14": (8.973, 8.536, 8.701, 23.851, 42.523),
    "T2T-ViT-24": (10.219, 10.893, 10.161, 27.187, 47.173),
    "DeiT-tiny": (9.383, 8.067, 9.908, 7.300, 32.210),
    "DeiT-small": (10.242, 9.983, 10.967, 14.387, 42.487),
    "DeiT-base": (11.325, 10.867, 9.042, 23.640, 44.630),
}
AUGMENTATION_ACCURACIES = {
    "None": (76.656, 29.427, 27.010, 30.302),
    "RC": (77.740, 28.615, 28.604, 30.177),
    "GN": (77.250, 28.552, 29.662, 29.563),
    "HF": (77.427, 29.458, 29.656, 29.417),
    "RC + HF": (78.000, 25.156, 30.125, 29.813),
    "GN + HF": (78.052, 30.156, 29.073, 29.917),
    "RC + GN": (77.510, 29.354, 29.448, 29.688),
    "RC + GN + HF": (78.781, 30.104, 28.885, 29.573),
}
CIFAR_BASELINE_ACCURACIES = {
    "ViT-B-16": (39.5, 0.0, 20.4, 0.0),
    "ViT-B-32": (37.9, 1.8, 20.8, 1.9),
    "ViT-R50": (40.8, 0.1, 22.0, 0.2),
    "ResNet-56": (23.0, 0.0, 6.0, 0.2),
    "ResNet-164": (29.0, 0.0, 7.6, 0.3),
}
CIFAR_SK_VIT_ACCURACIES = {
    "tiny": (51.6, 39.8, 30.5, 20.2),
    "small": (54.5, 32.8, 34.2, 23.7),
    "base": (50.9, 40.9, 35.1, 22.7),
}


def _add_patch_augmentations(options: Options, abbreviations: str = "RC GN HF") -> Options:
    """Return `options` with the patch augmentations in `abbreviations` enabled, and the others disabled."""
    augmentations = {name: abbreviation in abbreviations for abbreviation, name in PATCH_AUGMENTATION_OPTIONS.items()}
    return {**options, **augmentations}


def _make_baseline_variants(accuracies_by_label: Mapping[str, Accuracies]) -> list[StudyVariant]:
    options = _add_patch_augmentations(PLAIN_TRAINING, "")
    return [
        StudyVariant(label, BASELINE_SPECS[label], options, accuracies)
        for label, accuracies in accuracies_by_label.items()
    ]


def _make_size_variants(
    family: str, options: Options, accuracies_by_size: Mapping[str, Accuracies], baseline_family: str = ""
) -> list[StudyVariant]:
    """Return one variant for each size. Its baseline is the same size of `baseline_family`."""
    options = _add_patch_augmentations(options)
    variants = []
    for size, accuracies in accuracies_by_size.items():
        spec = make_ask_vit_spec(size.replace("-", "_"))
        baseline = baseline_family and f"{baseline_family} {size}"
        variants.append(StudyVariant(f"{family} {size}", spec, options, accuracies, baseline))
    return variants


def _make_mixer_variants(vit: Accuracies, se_vit: Accuracies, ask_vit: Accuracies) -> tuple[StudyVariant, ...]:
    plain_options = _add_patch_augmentations(PLAIN_TRAINING)
    mixed_options = _add_patch_augmentations(MIXED_TRAINING)
    return (
        StudyVariant("ViT", BASE_PLUS_SPEC.with_switches(mixer="none", se_stem=False), plain_options, vit),
        StudyVariant("SE-ViT", BASE_PLUS_SPEC.with_switches(mixer="se"), plain_options, se_vit, baseline="ViT"),
        StudyVariant("ASK-ViT", BASE_PLUS_SPEC, mixed_options, ask_vit, baseline="ViT"),
    )


def _make_augmentation_variants() -> tuple[StudyVariant, ...]:
    return tuple(
        StudyVariant(label, BASE_PLUS_SPEC, _add_patch_augmentations(MIXED_TRAINING, label), accuracies, "None")
        for label, accuracies in AUGMENTATION_ACCURACIES.items()
    )


STUDIES = (
    Study(
        name="ask-vit-2",
        title="ASK-ViT, table 2: beside other transformers",
        paper_recipe="ask-vit",
        columns=WHITE_BOX_COLUMNS,
        variants=(
            *_make_baseline_variants(BASELINE_ACCURACIES),
            *_make_size_variants("ASK-ViT", MIXED_TRAINING, ASK_VIT_ACCURACIES),
        ),
        figures=(
            FigureSpec(
                "Figure 4",
                ("TNT-B", "ConViT-B", "T2T-ViT-24", "DeiT-base", "ASK-ViT base-plus"),
                views="features",
                attack="mdi2fgsm",
            ),
        ),
    ),
    Study(
        name="ask-vit-3",
        title="ASK-ViT, table 3: SK, SE and neither, under white-box attacks",
        paper_recipe="ask-vit",
        columns=WHITE_BOX_COLUMNS,
        variants=_make_mixer_variants(
            vit=(12.031, 11.281, 10.250, 14.667, 28.733),
            se_vit=(17.406, 21.667, 18.635, 24.640, 35.533),
            ask_vit=SK_VIT_ACCURACIES["base-plus"],
        ),
        figures=(
            FigureSpec(
                "Figure 5",
                ("ViT", "SE-ViT", "ASK-ViT"),
                views="attention,block,branches",
                attack="mdi2fgsm",
                blocks=(1,),
            ),
        ),
    ),
    Study(
        name="ask-vit-4",
        title="ASK-ViT, table 4: SK, SE and neither, under black-box attacks",
        paper_recipe="ask-vit",
        columns=("rgf", "prgf", "parsimonious"),
        variants=_make_mixer_variants(
            vit=(17.021, 18.833, 17.948),
            se_vit=(19.406, 19.667, 18.865),
            ask_vit=(29.979, 29.896, 29.469),
        ),
    ),
    Study(
        name="ask-vit-5",
        title="ASK-ViT, table 5: with and without 20% adversarial images",
        paper_recipe="ask-vit",
        columns=WHITE_BOX_COLUMNS,
        variants=(
            *_make_size_variants("SK-ViT", PLAIN_TRAINING, SK_VIT_ACCURACIES),
            *_make_size_variants("ASK-ViT", MIXED_TRAINING, ASK_VIT_ACCURACIES, baseline_family="SK-ViT"),
        ),
    ),
    Study(
        name="ask-vit-6",
        title="ASK-ViT, table 6: patch-wise crop (RC), noise (GN) and flip (HF)",
        paper_recipe="ask-vit",
        columns=("cw", "mdi2fgsm", "imagenet_a"),
        variants=_make_augmentation_variants(),
        figures=(
            FigureSpec("Figure 6", tuple(AUGMENTATION_ACCURACIES), views="attention", attack="mdi2fgsm", blocks=(1,)),
        ),
        has_published_clean_accuracy=True,
    ),
    Study(
        name="ask-vit-7",
        title="ASK-ViT, table 7: CIFAR-10 and CIFAR-100",
        paper_recipe="ask-vit",
        columns=("fgsm", "pgd"),
        variants=(
            *_make_baseline_variants(CIFAR_BASELINE_ACCURACIES),
            *_make_size_variants("SK-ViT", PLAIN_TRAINING, CIFAR_SK_VIT_ACCURACIES),
        ),
        datasets=("cifar10", "cifar100"),
    ),
)
