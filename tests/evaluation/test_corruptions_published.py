"""In every set here, the first `severity` images of fog are inverted, and so misclassified. Others are unchanged."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import CLASS_COLORS, write_classes
from PIL import Image
from torch import nn

import askvit
from askvit.data.sources.corruption_files import find_corruption_files
from askvit.data.sources.corruption_sets import load_corruption_set
from askvit.data.splits import load_evaluation_split, load_training_split
from askvit.errors import InputError
from askvit.evaluation.corruptions_published import has_alexnet_baseline
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.threat_models.corruptions.threat_model import NAMES, Condition

IMAGE_COUNT = 20
LABELS = np.arange(IMAGE_COUNT) // 10
FOG_ACCURACIES = {severity: (IMAGE_COUNT - severity) / IMAGE_COUNT for severity in range(1, 6)}
FOG = "corruptions:only=fog"


class MeanThreshold(nn.Module):
    def forward(self, images):
        excess = images.mean((1, 2, 3)) - 0.5
        return torch.stack([-excess, excess], dim=1)


def make_images(name, severity):
    noise = np.random.default_rng(0).integers(0, 100, (IMAGE_COUNT, 8, 8, 3))
    images = (noise + 155 * LABELS.reshape(-1, 1, 1, 1)).astype(np.uint8)
    if name in ("fog", "spatter"):
        images[:severity] = 255 - images[:severity]
    return images


def write_arrays(root, names):
    root.mkdir(parents=True, exist_ok=True)
    np.save(root / "labels.npy", np.tile(LABELS, 5).astype(np.uint8))
    for name in names:
        np.save(root / f"{name}.npy", np.concatenate([make_images(name, severity) for severity in range(1, 6)]))
    return root


def write_directories(root, names, severities=range(1, 6)):
    for name in names:
        for severity in severities:
            for index, (image, label) in enumerate(zip(make_images(name, severity), LABELS, strict=True)):
                directory = root / name / str(severity) / str(label)
                directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(directory / f"{index:02}.png")
    return root


def evaluate(data, **options):
    return askvit.evaluate(MeanThreshold(), data, **options)


@pytest.fixture(scope="module")
def cifar_c(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("download") / "CIFAR-10-C", [*NAMES, "spatter"])


@pytest.fixture(scope="module")
def imagenet_c(tmp_path_factory):
    return write_directories(tmp_path_factory.mktemp("ImageNet-C"), ["fog", "pixelate"])


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("result")


@pytest.fixture(scope="module")
def result(cifar_c, output_directory):
    return evaluate(cifar_c, eps="2,5", out=output_directory)


def test_arrays_are_read_in_blocks_of_ascending_severity(result):
    assert result.corruptions.accuracies["fog"] == FOG_ACCURACIES


def test_extra_corruptions_are_left_out_of_the_mean(result):
    assert result.corruptions.mean_accuracy == pytest.approx(1 - 15 / (75 * IMAGE_COUNT))


def test_curve_is_the_worst_case_up_to_each_severity(result):
    assert result.curve == {2: 18 / 20, 5: 15 / 20}


def test_complete_set_is_reliable(result):
    assert result.reliable


def test_clean_accuracy_is_nan(result):
    assert math.isnan(result.clean_accuracy)


def test_stored_clean_accuracy_is_null(result):
    assert result.to_dict()["clean_accuracy"] is None


def test_report_says_that_clean_accuracy_was_not_measured(result, output_directory):
    assert "clean accuracy was not measured" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize("child", ["..", "fog.npy"])
def test_wrapper_directory_and_single_array_are_read(cifar_c, child):
    assert evaluate(cifar_c / child, threat=FOG).corruptions.accuracies == {"fog": FOG_ACCURACIES}


@pytest.mark.parametrize("child", [".", "fog"])
def test_directories_are_read(imagenet_c, child):
    assert evaluate(imagenet_c / child, threat=FOG).corruptions.accuracies == {"fog": FOG_ACCURACIES}


def test_directories_of_the_archives_are_searched(tmp_path):
    write_directories(tmp_path / "weather", ["fog"], [1])
    write_directories(tmp_path / "digital", ["contrast"], [2])

    assert set(find_corruption_files(tmp_path).paths) == {("fog", 1), ("contrast", 2)}


def test_sample_has_the_same_images_under_every_condition(imagenet_c):
    result = evaluate(imagenet_c, limit=8)

    assert result.robust.tolist() == (result.rows >= 5).tolist()


def test_partial_download_is_named_in_a_warning(imagenet_c):
    assert "lacks gaussian_noise, shot_noise" in evaluate(imagenet_c).warnings[0]


def test_stated_subset_has_no_warning(imagenet_c):
    assert evaluate(imagenet_c, threat="corruptions:only=fog+pixelate:severity=2").warnings == []


def test_missing_severities_are_left_out_of_the_table(tmp_path):
    assert evaluate(write_directories(tmp_path, ["fog"], [5])).corruptions.accuracies == {"fog": {5: 15 / 20}}


def test_completed_download_does_not_reuse_the_output_directory(tmp_path):
    evaluate(write_arrays(tmp_path / "data", ["pixelate"]), out=tmp_path / "out")

    with pytest.raises(InputError, match="other published_corruptions"):
        evaluate(write_arrays(tmp_path / "data", ["snow"]), out=tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "linf"}, "not an ordinary data set"),
        ({"eps": 0}, "has no clean images"),
        ({"eps": "8/255"}, "severity of corruptions must be an integer"),
        ({"attacks": "pgd"}, "holds finished corrupted images"),
        ({"threat": "corruptions:only=snow"}, "has no images for corruptions"),
    ],
)
def test_options_that_need_other_images_are_refused(imagenet_c, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(imagenet_c, **options)


@pytest.mark.parametrize("fixture_name", ["cifar_c", "imagenet_c"])
def test_set_is_not_read_as_training_data(request, fixture_name):
    with pytest.raises(InputError, match="not an ordinary data set"):
        load_training_split(request.getfixturevalue(fixture_name))


def test_truncated_array_is_named(tmp_path):
    path = write_arrays(tmp_path, ["fog", "snow"]) / "snow.npy"
    path.write_bytes(path.read_bytes()[:1000])

    with pytest.raises(InputError, match=r"snow\.npy is missing, truncated"):
        evaluate(tmp_path)


def test_missing_labels_are_named(tmp_path):
    (write_arrays(tmp_path, ["fog"]) / "labels.npy").unlink()

    with pytest.raises(InputError, match=r"labels\.npy is missing"):
        evaluate(tmp_path)


def test_labels_that_differ_between_severities_are_refused(tmp_path):
    np.save(write_arrays(tmp_path, ["fog"]) / "labels.npy", LABELS.repeat(5))

    with pytest.raises(InputError, match="once or repeated for each severity"):
        evaluate(tmp_path)


def test_partly_unpacked_directory_is_named(tmp_path):
    shutil.rmtree(write_directories(tmp_path, ["fog"], [1, 2]) / "fog" / "1" / "1")

    with pytest.raises(InputError, match=r"the same 20 images, but \S+1 has 10"):
        evaluate(tmp_path)


def test_skip_unreadable_keeps_the_images_that_every_condition_has(tmp_path):
    (write_directories(tmp_path, ["fog"], [1, 2]) / "fog" / "2" / "0" / "03.png").unlink()

    assert evaluate(tmp_path, skip_unreadable=True).rows.tolist() == [row for row in range(IMAGE_COUNT) if row != 3]


def test_images_at_the_input_size_are_not_resized_again(imagenet_c):
    corruption_set = load_corruption_set(
        find_corruption_files(imagenet_c), [Condition("fog", 2)], skip_unreadable=False
    )
    preprocessing = PreprocessConfig((3, 8, 8), crop_pct=0.5, always_resize=True)

    images = corruption_set.get_images(Condition("fog", 2), torch.arange(IMAGE_COUNT)).read(preprocessing)

    assert np.array_equal(images.permute(0, 2, 3, 1), make_images("fog", 2))


def test_one_severity_directory_is_ordinary_data_with_a_note(imagenet_c):
    assert "corrupted already, by fog at severity 3" in load_evaluation_split(imagenet_c / "fog" / "3").notes[-1]


def test_one_severity_directory_is_not_corrupted_again(imagenet_c):
    assert evaluate(imagenet_c / "fog" / "3", threat="corruptions").corruptions.accuracies == {"fog": {3: 17 / 20}}


def test_classes_named_like_corruptions_are_ordinary_data(tmp_path):
    write_classes(tmp_path, dict(zip(["fog", "frost", "snow"], CLASS_COLORS.values(), strict=True)))

    assert load_evaluation_split(tmp_path).class_names == ("fog", "frost", "snow")


@pytest.mark.parametrize(
    ("class_name", "size", "output_count", "expected"),
    [
        ("n01440764", 224, 1000, True),
        ("n01440764", 64, 1000, False),
        ("n01440764", 224, 200, False),
        ("cat", 224, 1000, False),
    ],
)
def test_alexnet_baseline_needs_imagenet_classes_and_size(tmp_path, class_name, size, output_count, expected):
    write_classes(tmp_path / "fog" / "1", {class_name: (9, 9, 9)}, count=1, size=(size, size))
    corruption_set = load_corruption_set(find_corruption_files(tmp_path), [Condition("fog", 1)], skip_unreadable=False)

    assert has_alexnet_baseline(corruption_set, output_count) == expected


def test_array_named_like_a_corruption_beside_images_is_not_a_published_set(tmp_path):
    np.save(write_classes(tmp_path, CLASS_COLORS) / "contrast.npy", np.zeros(12))

    assert find_corruption_files(tmp_path) is None
