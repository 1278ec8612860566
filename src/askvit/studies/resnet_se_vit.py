"""Tables 2 to 9 and figures 4 to 8 of the ResNet-SE-ViT paper. The numbers are its published accuracies, in percent."""

from collections.abc import Sequence

from askvit.studies.declaration import PLAIN_TRAINING, FigureSpec, ModelSpec, Study, StudyVariant
from askvit.studies.model_specs import BASELINE_SPECS, make_resnet_se_vit_spec

WHITE_BOX_COLUMNS = ("bim", "cw", "deepfool", "di2fgsm", "mdi2fgsm")
BLACK_BOX_COLUMNS = ("parsimonious", "prgf", "rgf")

RESNET_SE_LABEL = "ResNet-SE-ViT-21"
RESNET_SE_SPEC = make_resnet_se_vit_spec()
RESNET_SPEC = RESNET_SE_SPEC.with_switches(projection="resnet")
CVT_SPEC = RESNET_SE_SPEC.with_switches(projection="depthwise")
TABLE_2_SPECS = BASELINE_SPECS | {
    "ResNet-SE-ViT-13": make_resnet_se_vit_spec(13),
    "ResNet-SE-ViT-13 at 384": make_resnet_se_vit_spec(13, image_size=384),
    RESNET_SE_LABEL: RESNET_SE_SPEC,
    "ResNet-SE-ViT-21 at 384": make_resnet_se_vit_spec(21, image_size=384),
}

WHITE_BOX_ACCURACIES = (19.812, 17.083, 18.802, 21.490, 18.010)
BLACK_BOX_ACCURACIES = (18.830, 18.490, 16.920)
DI2FGSM_ACCURACY = WHITE_BOX_ACCURACIES[WHITE_BOX_COLUMNS.index("di2fgsm")]
TABLE_2_ACCURACIES = {
    "TNT-S": (10.055, 11.066, 12.112, 11.245, 12.464),
    "TNT-B": (11.060, 13.562, 11.083, 11.914, 13.596),
    "PyramidTNT-Ti": (13.119, 11.562, 11.256, 8.152, 9.826),
    "PyramidTNT-S": (14.551, 12.179, 11.943, 10.654, 10.288),
    "PyramidTNT-M": (14.710, 11.129, 12.839, 13.868, 12.568),
    "PyramidTNT-B": (15.146, 12.156, 13.303, 12.685, 12.260),
    "T2T-ViT-14": (10.737, 8.973, 8.084, 8.536, 8.701),
    "T2T-ViT-19": (12.685, 10.195, 9.187, 9.344, 9.312),
    "T2T-ViT-24": (13.192, 10.219, 10.167, 10.893, 10.161),
    "DeiT-tiny": (11.896, 9.383, 10.108, 8.067, 9.908),
    "DeiT-small": (12.596, 10.242, 11.975, 9.983, 10.967),
    "DeiT-base": (13.781, 11.325, 10.458, 10.867, 9.042),
    "ResNet-SE-ViT-13": (13.684, 16.260, 18.490, 21.146, 16.100),
    "ResNet-SE-ViT-13 at 384": (15.188, 19.156, 23.825, 19.784, 18.985),
    RESNET_SE_LABEL: WHITE_BOX_ACCURACIES,
    "ResNet-SE-ViT-21 at 384": (18.586, 17.892, 19.156, 18.760, 19.177),
}


def _make_study(
    table_number: int, title: str, columns: tuple[str, ...], variants: Sequence[StudyVariant], *figures: FigureSpec
) -> Study:
    return Study(
        name=f"resnet-se-vit-{table_number}",
        title=f"ResNet-SE-ViT, table {table_number}: {title}",
        paper_recipe="resnet-se-vit",
        columns=columns,
        variants=tuple(variants),
        figures=figures,
    )


def _make_comparison_variants(
    baseline_label: str, baseline_spec: ModelSpec, baseline_accuracies: tuple[float, ...], accuracies: tuple[float, ...]
) -> list[StudyVariant]:
    """Return a baseline and ResNet-SE-ViT-21."""
    return [
        StudyVariant(baseline_label, baseline_spec, PLAIN_TRAINING, baseline_accuracies),
        StudyVariant(RESNET_SE_LABEL, RESNET_SE_SPEC, PLAIN_TRAINING, accuracies, baseline_label),
    ]


def _make_ablation_variants(baseline_label: str, ablations: dict[str, tuple[ModelSpec, float]]) -> list[StudyVariant]:
    """Return ResNet-SE-ViT-21 as `baseline_label`, and then `ablations`: a spec and its accuracy for each label."""
    variants = [StudyVariant(baseline_label, RESNET_SE_SPEC, PLAIN_TRAINING, (DI2FGSM_ACCURACY,))]
    for label, (spec, accuracy) in ablations.items():
        variants.append(StudyVariant(label, spec, PLAIN_TRAINING, (accuracy,), baseline_label))
    return variants


def _make_depth_spec(paper_depths: tuple[int, ...], reduced_depths: tuple[int, ...]) -> ModelSpec:
    return RESNET_SE_SPEC.with_scale_switches(
        paper={"depths": paper_depths}, small={"depths": reduced_depths}, smoke={"depths": reduced_depths}
    )


CLASS_TOKEN_VARIANTS = _make_ablation_variants(
    "Stage 3",
    {
        "Stage 1": (RESNET_SE_SPEC.with_switches(cls_stage=1), 16.530),
        "Stage 2": (RESNET_SE_SPEC.with_switches(cls_stage=2), 20.010),
        "None": (RESNET_SE_SPEC.with_switches(cls_stage="none"), 20.820),
    },
)
DEPTH_VARIANTS = _make_ablation_variants(
    "[1, 4, 16]",
    {
        "[1, 16, 4]": (_make_depth_spec((1, 16, 4), (1, 2, 1)), 20.594),
        "[16, 1, 4]": (_make_depth_spec((16, 1, 4), (2, 1, 1)), 17.510),
        "[5, 16, 0]": (_make_depth_spec((5, 16, 0), (2, 2, 0)), 14.560),
    },
)
POSITION_EMBEDDING_VARIANTS = _make_ablation_variants(
    "None",
    {
        "Stage 1": (RESNET_SE_SPEC.with_switches(pos_stage=1), 18.680),
        "Stage 2": (RESNET_SE_SPEC.with_switches(pos_stage=2), 19.730),
        "Stage 3": (RESNET_SE_SPEC.with_switches(pos_stage=3), 18.310),
    },
)

STUDIES = (
    _make_study(
        2,
        "beside other transformers",
        WHITE_BOX_COLUMNS,
        [
            StudyVariant(label, TABLE_2_SPECS[label], PLAIN_TRAINING, accuracies)
            for label, accuracies in TABLE_2_ACCURACIES.items()
        ],
        FigureSpec(
            "Figure 4",
            ("TNT-B", "PyramidTNT-B", "T2T-ViT-24", "DeiT-base", "ResNet-SE-ViT-13"),
            views="attention,cam",
            attack="mdi2fgsm",
        ),
    ),
    _make_study(
        3,
        "beside CvT, under white-box attacks",
        WHITE_BOX_COLUMNS,
        _make_comparison_variants("CvT-21", CVT_SPEC, (17.958, 15.785, 17.208, 16.833, 16.532), WHITE_BOX_ACCURACIES),
    ),
    _make_study(
        4,
        "beside CvT, under black-box attacks",
        BLACK_BOX_COLUMNS,
        _make_comparison_variants("CvT-21", CVT_SPEC, (14.296, 14.576, 13.370), BLACK_BOX_ACCURACIES),
        FigureSpec("Figure 5", ("CvT-21", RESNET_SE_LABEL), views="attention,cam", attack="prgf"),
    ),
    _make_study(
        5,
        "with and without SE, under white-box attacks",
        WHITE_BOX_COLUMNS,
        _make_comparison_variants(
            "ResNet-ViT", RESNET_SPEC, (18.080, 15.890, 14.260, 19.370, 19.630), WHITE_BOX_ACCURACIES
        ),
        FigureSpec("Figure 6", ("ResNet-ViT", RESNET_SE_LABEL), views="attention,cam", attack="mdi2fgsm"),
    ),
    _make_study(
        6,
        "with and without SE, under black-box attacks",
        BLACK_BOX_COLUMNS,
        _make_comparison_variants("ResNet-ViT", RESNET_SPEC, (14.480, 14.020, 15.040), BLACK_BOX_ACCURACIES),
        FigureSpec("Figure 7", (RESNET_SE_LABEL, "ResNet-ViT"), views="projection", attack="prgf", blocks=(1,)),
    ),
    _make_study(7, "the class token's stage", ("di2fgsm",), CLASS_TOKEN_VARIANTS),
    _make_study(
        8,
        "the blocks in each stage",
        ("di2fgsm",),
        DEPTH_VARIANTS,
        FigureSpec(
            "Figure 8",
            tuple(variant.label for variant in DEPTH_VARIANTS),
            views="projection",
            attack="di2fgsm",
            blocks=(1, -1),
        ),
    ),
    _make_study(9, "the position embedding's stage", ("di2fgsm",), POSITION_EMBEDDING_VARIANTS),
)
