import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CLASS_COLORS, write_classes
from PIL import Image
from synthetic_images import make_copies, make_parts, make_photos, write_images
from torch import nn

import askvit
from askvit import InputError
from askvit.data.dataset import ImageSet
from askvit.evaluation.context import open_evaluation_context
from askvit.leakage import TrainingImageIndex
from askvit.options import AttackOptions
from askvit.pipeline.selection import TRAIN_SPLIT_WARNING
from askvit.storage.serialization import ignore_progress


def make_module():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))


def train_model(data="data"):
    return askvit.train(make_module(), data, out="run", eps=0, epochs=1, image_size=32)


def select_images(model, data=None, **options):
    with open_evaluation_context(model, data, AttackOptions(**options), ignore_progress) as context:
        return context


def get_stems(context):
    return [Path(name).stem for name in context.data.get_names()]


def convert_to_jpeg(directory):
    for path in list(Path(directory).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=75)
        path.unlink()


def keep_only_exact_hashes(model):
    """Reduce the index to what askvit 0.4.2 stored."""
    index = TrainingImageIndex.from_tensors({"digests": model.metadata.training_image_hashes.to_tensors()["digests"]})
    model.metadata = replace(model.metadata, training_image_hashes=index)


@pytest.fixture
def model():
    write_images("data", make_photos(50))
    return train_model()


def test_own_data_saved_as_jpeg_gives_same_held_out_images(model):
    expected = get_stems(select_images(model))
    convert_to_jpeg("data")

    context = select_images(askvit.load(make_module(), weights="run"))

    assert get_stems(context) == expected
    assert context.warnings == []


@pytest.mark.parametrize("options", [{"limit": 3}, {"first": 3}])
def test_subset_holds_no_copy_of_a_training_image(model, options):
    held_out_stems = set(get_stems(select_images(model)))
    write_images("halved", make_copies(make_photos(50), 2))

    stems = get_stems(select_images(model, "halved", **options))

    assert len(held_out_stems.intersection(stems)) == 3


def test_resized_copies_are_held_out_with_their_originals():
    photos = make_photos(50)
    write_images("data", photos)
    write_images("data", make_copies(photos, 2), ".bmp")

    context = select_images(train_model())

    assert len(context.data) == 20
    assert len(set(get_stems(context))) == 10
    assert len(context.copy_groups.unique()) == 10


def test_thirty_near_copies_form_one_copy_group():
    noise = torch.randn(240, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    images = (make_photos(8).repeat(30, 1, 1, 1) + noise).clamp(0, 255).byte()

    context = select_images(make_module(), (images, torch.arange(240) % 2))

    assert context.copy_groups.tolist() == [*range(8)] * 30


def test_fine_tuned_model_recognizes_copies_from_its_starting_run(model):
    expected = get_stems(select_images(model))
    convert_to_jpeg("data")
    write_images("other", make_photos(20, seed=1))

    fine_tuned_model = askvit.train(model, "other", out="fine-tuned", eps=0, epochs=1)

    assert get_stems(select_images(fine_tuned_model, "data")) == expected


def test_train_split_scores_training_images_with_a_warning(model):
    context = select_images(model, split="train")

    assert len(context.data) == 40
    assert context.warnings == [TRAIN_SPLIT_WARNING]


def test_train_split_of_other_data_is_scored_whole(model):
    write_images("other", torch.cat([make_photos(50)[:4], make_photos(20, seed=1)]))

    assert len(select_images(model, "other", split="train").data) == 24


def test_train_split_is_unreliable_for_a_model_without_an_index():
    result = askvit.evaluate(make_module(), (make_photos(4), [0, 1, 0, 1]), split="train", eps=0)

    assert TRAIN_SPLIT_WARNING in result.warnings


def test_run_of_0_4_2_warns_if_its_own_data_was_converted(model):
    keep_only_exact_hashes(model)
    convert_to_jpeg("data")

    (warning,) = select_images(model).warnings

    assert warning.startswith("None of the model's training images were recognized")


def test_run_of_0_4_2_does_not_warn_about_its_own_test_split():
    write_images("data/train", make_photos(20))
    write_images("data/test", make_photos(10, seed=1))
    model = train_model()
    keep_only_exact_hashes(model)

    assert select_images(model).warnings == []


def test_converted_parts_that_cannot_be_recognized_give_a_warning():
    write_images("data", make_parts(50, max_shift=0, noise_std=1))
    model = train_model()
    convert_to_jpeg("data")

    (warning,) = select_images(model).warnings

    assert "training images may have been scored" in warning


def test_added_images_give_no_warning(model):
    write_images("data", make_photos(10, seed=1), ".bmp")

    assert select_images(model).warnings == []


def test_deleted_class_gives_no_warning(model):
    shutil.rmtree("data/a")

    assert select_images(model).warnings == []


def test_limit_samples_by_class_from_seed():
    data = make_photos(100), (torch.arange(100) >= 80).long()

    sample, repeated, reseeded = (select_images(make_module(), data, limit=10, seed=seed).data for seed in (0, 0, 1))

    assert sample.labels.bincount().tolist() == [8, 2]
    assert torch.equal(sample.rows, repeated.rows)
    assert not torch.equal(sample.rows, reseeded.rows)


def test_first_selects_leading_images():
    data = make_photos(10), (torch.arange(10) >= 8).long()

    assert select_images(make_module(), data, first=5).data.rows.tolist() == [0, 1, 2, 3, 4]


def test_held_out_and_training_images_are_disjoint(run, color_directory):
    held_out_names = select_images(run).data.get_names()
    training_names = select_images(run, color_directory, split="train").data.get_names()

    assert len(held_out_names) == 24
    assert len(training_names) == 96
    assert set(held_out_names).isdisjoint(training_names)


def test_data_of_only_training_images_is_refused(run):
    Path("copy/red").mkdir(parents=True)
    Image.open(select_images(run, split="train").data.get_names()[-1]).save("copy/red/renamed.bmp")

    with pytest.raises(InputError, match="trained on all"):
        select_images(run, "copy")


def test_limit_samples_only_held_out_images(run):
    held_out_names = set(select_images(run).data.get_names())

    for limit in (1, 2, 3, 12):
        assert held_out_names.issuperset(select_images(run, limit=limit, seed=limit).data.get_names())


def test_limit_reads_only_its_sample_of_new_images(run, tmp_path, monkeypatch):
    write_classes(tmp_path / "new", CLASS_COLORS, count=10, seed=7)
    scanned_counts = []
    original_scan = ImageSet.scan

    def record_scan(images, *arguments, **keywords):
        scanned_counts.append(len(images))
        return original_scan(images, *arguments, **keywords)

    monkeypatch.setattr(ImageSet, "scan", record_scan)

    assert len(select_images(run, "new", limit=6).data) == 6
    assert max(scanned_counts) == 6
