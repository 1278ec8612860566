"""Example sets: adversarial images as PNG files, beside their clean originals and a manifest."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from askvit.data.dataset import ImageSet, make_image_set
from askvit.data.decoding import FileSource
from askvit.errors import InputError
from askvit.runtime.pixel_conversion import to_pil
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.storage.serialization import EXAMPLES_FILE, open_record
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import read_threat_model

CLEAN = "clean"


@dataclass(frozen=True)
class ExampleSet:
    directory: Path
    threat: ThreatModel
    source_model: str
    preprocessing: PreprocessConfig
    clean: ImageSet
    attacks: list[dict[str, Any]]  # as in the manifest
    _files: list[FileSource]

    def get_adversarial_images(self, attack: int, clean: ImageSet) -> ImageSet:
        """Return the examples that the attack at index `attack` made of `clean`, any subset of `self.clean`."""
        return replace(clean, source=self._files[attack])


def is_example_set(data: Any) -> bool:
    return isinstance(data, str | PathLike) and (Path(data).expanduser() / EXAMPLES_FILE).is_file()


def get_attack_directory_name(attack_index: int) -> str:
    return f"attack-{attack_index + 1}"


def write_images(directory: Path, images: Tensor, first_row: int) -> None:
    directory.mkdir(exist_ok=True)
    for row, image in enumerate(images, first_row):
        to_pil(image).save(_get_image_path(directory, row), compress_level=1)


def read_examples(path: str | PathLike[str]) -> ExampleSet:
    directory = Path(path).expanduser()
    if not is_example_set(directory):
        raise InputError(f"{path} is not an example set: it has no {EXAMPLES_FILE}. Make one with `askvit attack`.")
    with open_record(directory / EXAMPLES_FILE) as record:
        labels = torch.tensor(record["labels"])
        names = [CLEAN, *map(get_attack_directory_name, range(len(record["attacks"])))]
        clean, *adversarial = (_list_images(directory / name, len(labels)) for name in names)
        return ExampleSet(
            directory,
            read_threat_model(record["threat"]),
            record["source_model"],
            PreprocessConfig.from_dict(record["fit"]),
            replace(make_image_set(str(path), clean, labels, record["class_names"]), is_preprocessed=True),
            record["attacks"],
            adversarial,
        )


def _list_images(directory: Path, image_count: int) -> FileSource:
    return FileSource([str(_get_image_path(directory, row)) for row in range(image_count)])


def _get_image_path(directory: Path, row: int) -> Path:
    return directory / f"{row:06}.png"
