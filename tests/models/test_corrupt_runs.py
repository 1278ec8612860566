import shutil
from pathlib import Path

import pytest

import askvit
from askvit import InputError


def test_truncated_weights_file_is_named(run):
    weights_path = Path(shutil.copytree(run, "copy"), "best.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:5000])

    with pytest.raises(InputError, match=r"best\.safetensors.*(cut short|truncated)"):
        askvit.load("copy")


def test_newer_format_version_asks_for_upgrade(run):
    Path(shutil.copytree(run, "copy"), "run.json").write_text('{"format_version": 99}')

    with pytest.raises(InputError, match="Upgrade"):
        askvit.load("copy")
