from pathlib import Path

import pytest
import torch
from helpers import Linear, make_cnn
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import askvit
from askvit import InputError
from askvit.storage.locking import LOCK_FILE

LINEAR_MODEL = Linear(count=4)
OPTIONS = {"eps": 0.02, "attacks": "fgsm", "out": "set"}


def read_images(directory):
    return torch.stack([to_tensor(Image.open(path)) for path in sorted(directory.iterdir())])


def get_adversarial_flags(examples):
    return [torch.tensor(entry["adversarial"]).bool() for entry in examples.attacks]


def read_adversarial_images(examples):
    return [read_images(examples.directory / f"attack-{index + 1}") for index in range(len(examples.attacks))]


@pytest.fixture(scope="module")
def model_and_data():
    return make_cnn(count=30)


@pytest.fixture(scope="module", params=[("linf", 0.02, "pgd:steps=5,deepfool"), ("l2", 0.2, "pgd:steps=5")], ids=str)
def examples(request, model_and_data, tmp_path_factory):
    norm, eps, attacks = request.param
    return askvit.attack(*model_and_data, eps=eps, norm=norm, attacks=attacks, out=tmp_path_factory.mktemp("set"))


def test_manifest_lists_files_that_are_misclassified(examples, model_and_data):
    model, (_, labels) = model_and_data

    for images, is_adversarial in zip(read_adversarial_images(examples), get_adversarial_flags(examples), strict=True):
        assert is_adversarial.any()
        assert torch.equal(model(images).argmax(1) != labels, is_adversarial)


def test_stored_perturbations_are_within_eps(examples):
    clean_images = read_images(examples.directory / "clean")

    for images in read_adversarial_images(examples):
        norms = (images - clean_images).flatten(1).norm(examples.threat.order, dim=1)
        assert norms.max() <= examples.threat.eps + 1e-6


def test_example_set_is_scored_as_transfer_attack(examples, model_and_data):
    result = askvit.evaluate(model_and_data[0], examples.directory)

    assert result.threat == examples.threat
    assert result.transfer_from == "Sequential"
    assert result.robust_accuracy is None
    for attack_result, is_adversarial in zip(result.attacks, get_adversarial_flags(examples), strict=True):
        assert torch.equal(attack_result.broken, is_adversarial & result.clean)


def test_example_set_refuses_other_eps(examples, model_and_data):
    with pytest.raises(InputError, match="Remove eps and norm"):
        askvit.evaluate(model_and_data[0], examples.directory, eps=examples.threat.eps / 2)


def test_examples_that_quantization_reverts_are_counted():
    class ThresholdModel(nn.Module):
        def forward(self, images):
            return images.mean((1, 2, 3)) * 255 - 127.8

    def set_levels(model, images, labels, threat):
        """The first two are misclassified until they are rounded to 128. The last is never misclassified."""
        return torch.tensor([127.6, 127.7, 127.0, 126.2, 128.0]).view(5, 1, 1, 1).expand_as(images) / 255

    data = torch.full((5, 1, 2, 2), 128 / 255), torch.ones(5)

    (entry,) = askvit.attack(ThresholdModel(), data, eps="2/255", attacks=set_levels, out="set").attacks

    assert entry["lost_to_rounding"] == 2
    assert entry["adversarial"] == [0, 0, 1, 1, 0]


def test_directory_with_content_is_refused():
    Path("set").mkdir()
    Path("set/notes.txt").touch()

    with pytest.raises(InputError, match="not empty"):
        askvit.attack(LINEAR_MODEL, LINEAR_MODEL.data, **OPTIONS)

    assert list(Path("set").iterdir()) == [Path("set/notes.txt")]


def test_concurrent_attack_is_refused_before_first_file_is_written():
    messages = []

    def start_second_attack(description, fraction):
        if description == "Attacking" and not messages:
            with pytest.raises(InputError) as error:
                askvit.attack(LINEAR_MODEL, LINEAR_MODEL.data, **OPTIONS | {"eps": 0.04})
            messages.append(str(error.value))

    examples = askvit.attack(LINEAR_MODEL, LINEAR_MODEL.data, progress=start_second_attack, **OPTIONS)

    assert "Another process" in messages[0]
    assert examples.threat.eps == 0.02


def test_stale_lock_file_is_not_content():
    Path("set").mkdir()
    Path("set", LOCK_FILE).touch()

    askvit.attack(LINEAR_MODEL, LINEAR_MODEL.data, **OPTIONS)

    assert {path.name for path in Path("set").iterdir()} == {"clean", "attack-1", "examples.json"}
