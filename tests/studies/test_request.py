from pathlib import Path

import pytest
from helpers import CLASS_COLORS, write_classes

import askvit
from askvit import InputError
from askvit.studies.request import make_plans


def get_job_directories(plan):
    return {job.directory for job in plan.iterate_jobs()}


def test_rows_match_label_part_and_drop_missing_baselines():
    (plan,) = make_plans("mixers", out="out", rows=["sk"])

    assert [(variant.label, variant.baseline) for variant in plan.study.variants] == [
        ("SK, plain", None),
        ("SK, adversarial", None),
        ("SK, 20% mix", "SK, plain"),
    ]


def test_rows_reduce_figures():
    _, plan = make_plans("mixers,projections", out="out", rows=["sk", "ResNet-SE, plain"])

    assert [figure.variant_labels for figure in plan.study.figures] == [("ResNet-SE, plain",)]


def test_rows_drop_study_without_match():
    plans = make_plans("mixers,projections", out="out", rows="SE")

    assert [(plan.study.name, len(plan.study.variants)) for plan in plans] == [("mixers", 2)]


def test_rows_reuse_jobs_of_full_study():
    (full_plan,) = make_plans("mixers", out="out")
    (reduced_plan,) = make_plans("mixers", out="out", rows="SE")

    assert get_job_directories(reduced_plan) < get_job_directories(full_plan)


def test_image_size_changes_directory_but_not_threat_model():
    (plan,) = make_plans("mixers", "mini-imagenet", out="out", image_size=32)

    assert plan.directory.name == "mini-imagenet-32px-small"
    assert plan.source_job.image_size == 32
    assert plan.threat.eps == 4 / 255


def test_datasets_with_same_name_are_rejected(tmp_path):
    paths = [write_classes(tmp_path / parent / "data", CLASS_COLORS, count=10) for parent in ("a", "b")]

    with pytest.raises(InputError, match="same name"):
        make_plans("mixers", paths, out="out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "ask-vit-1"}, "Unknown study"),
        ({"scale": "big"}, "Unknown scale"),
        ({"seeds": 0}, "seeds"),
        ({"eps": 0}, "eps=0.* 1/255"),
        ({"rows": ["SK, plane"]}, "Did you mean sk, plain"),
        ({"scale": "paper", "image_size": 32}, r"image.size"),
    ],
)
def test_invalid_option_is_rejected_before_writing(options, message):
    with pytest.raises(InputError, match=message):
        askvit.study(**{"names": "mixers"} | options)

    assert not Path("runs").exists()
