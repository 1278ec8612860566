import runpy
import sys
from pathlib import Path

import pytest
import torch

import askvit
from askvit import InputError
from askvit.models import bundled
from askvit.threat_models.lp import Linf

NAME = "ask_vit_nano.cifar10"
BUNDLER = runpy.run_path(str(Path(__file__).parents[2] / "tools/bundle_model.py"))


@pytest.fixture
def bundled_run(run, monkeypatch):
    """Makes `NAME` load a bundle of `run`."""
    monkeypatch.setattr(bundled, "DIRECTORY", Path.cwd())
    monkeypatch.setattr(sys, "argv", ["bundle_model.py", str(run), NAME])
    BUNDLER["main"]()
    return run


def test_bundled_file_is_under_3_megabytes():
    assert bundled.get_bundle_path(NAME).stat().st_size < 3_000_000


def test_bundled_model_describes_its_training():
    metadata = askvit.load(NAME).metadata

    assert (metadata.threat, metadata.class_names[0], metadata.warnings) == (Linf(8 / 255), "airplane", ())


def test_bundled_model_rejects_switches():
    with pytest.raises(InputError, match="Switches apply to a registered name"):
        askvit.load(NAME, mixer="se")


def test_bundle_reproduces_logits_of_its_run(bundled_run):
    model = askvit.load(bundled_run)
    images = torch.rand(8, *model.metadata.preprocessing.shape, generator=torch.Generator().manual_seed(0))

    torch.testing.assert_close(askvit.load(NAME)(images), model(images), atol=0.05, rtol=0.02)


def test_bundle_leaves_out_the_training_images_that_its_run_does(bundled_run, color_directory):
    expected = askvit.evaluate(bundled_run, color_directory, eps=0)

    result = askvit.evaluate(NAME, color_directory, eps=0)

    assert result.image_count == expected.image_count
