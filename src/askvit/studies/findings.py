"""The papers' central claims, with the controls that the papers lack: equal parameter counts and equal training."""

from askvit.studies.declaration import (
    ADVERSARIAL_TRAINING,
    MIXED_TRAINING,
    PLAIN_TRAINING,
    FigureSpec,
    ModelSpec,
    Options,
    Study,
    StudyVariant,
)
from askvit.studies.model_specs import make_ask_vit_spec
from askvit.studies.resnet_se_vit import BLACK_BOX_COLUMNS, CVT_SPEC, RESNET_SE_SPEC, RESNET_SPEC, WHITE_BOX_COLUMNS

# Smaller than the other studies' small-scale networks, so that three seeds take a few CPU hours.
SMALL_RVT_SWITCHES: Options = {"widths": (32, 96), "depths": (1, 1), "heads": (1, 3)}
SMALL_CVT_SWITCHES: Options = {"widths": (16, 32, 64), "depths": (1, 1, 1), "heads": (1, 1, 2), "patch_size": 4}

SK_SPEC = make_ask_vit_spec("tiny").with_scale_switches(small=SMALL_RVT_SWITCHES)
NO_MIXER_SPEC = SK_SPEC.with_switches(mixer="none")
# These values of `mlp_ratio` match the parameter count of `SK_SPEC`.
WIDENED_SPEC = NO_MIXER_SPEC.with_scale_switches(
    paper={"mlp_ratio": 4.71}, small={"mlp_ratio": 2.75}, smoke={"mlp_ratio": 6}
)
NO_PATCH_AUGMENTATIONS = dict.fromkeys(("patch_crop", "patch_noise", "patch_flip"), False)
TRAINING_REGIMES = {"plain": PLAIN_TRAINING, "adversarial": ADVERSARIAL_TRAINING}

# For each label, the network and the label of its baseline.
MIXER_MODELS = {
    "None": (NO_MIXER_SPEC, "None"),
    "Widened": (WIDENED_SPEC, "None"),
    "SE": (SK_SPEC.with_switches(mixer="se"), "None"),
    "SK": (SK_SPEC, "None"),
}
PROJECTION_MODELS = {
    "CvT": (CVT_SPEC.with_scale_switches(small=SMALL_CVT_SWITCHES), "CvT"),
    "ResNet": (RESNET_SPEC.with_scale_switches(small=SMALL_CVT_SWITCHES), "CvT"),
    "ResNet-SE": (RESNET_SE_SPEC.with_scale_switches(small=SMALL_CVT_SWITCHES), "ResNet"),
}


def _make_regime_variants(models: dict[str, tuple[ModelSpec, str]], extra_options: Options) -> list[StudyVariant]:
    """Return each of `models` under each training regime, with its baseline under the same regime."""
    variants = []
    for regime, regime_options in TRAINING_REGIMES.items():
        options = {**regime_options, **extra_options}
        for label, (spec, baseline_label) in models.items():
            variants.append(StudyVariant(f"{label}, {regime}", spec, options, baseline=f"{baseline_label}, {regime}"))
    return variants


STUDIES = (
    Study(
        name="mixers",
        title="Do SK and SE units help?",
        paper_recipe="ask-vit",
        columns=("cw", "di2fgsm", "mdi2fgsm", "rgf", "prgf", "parsimonious"),
        variants=(
            *_make_regime_variants(MIXER_MODELS, NO_PATCH_AUGMENTATIONS),
            StudyVariant("SK, 20% mix", SK_SPEC, {**MIXED_TRAINING, **NO_PATCH_AUGMENTATIONS}, baseline="SK, plain"),
        ),
        figures=(
            FigureSpec(
                "Inside the first block",
                ("None, adversarial", "SE, adversarial", "SK, adversarial"),
                views="attention,block,branches",
                attack="mdi2fgsm",
                blocks=(1,),
            ),
        ),
    ),
    Study(
        name="projections",
        title="Do ResNet-SE projections help?",
        paper_recipe="resnet-se-vit",
        columns=(*WHITE_BOX_COLUMNS, *BLACK_BOX_COLUMNS),
        variants=tuple(_make_regime_variants(PROJECTION_MODELS, {})),
        figures=(
            FigureSpec(
                "Inside the first projection",
                ("ResNet-SE, plain", "ResNet-SE, adversarial"),
                views="projection,cam",
                attack="mdi2fgsm",
                blocks=(1,),
            ),
        ),
    ),
)
