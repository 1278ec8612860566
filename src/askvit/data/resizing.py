"""A source whose images all have one size, whatever size they are stored at."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from askvit.data.dataset import Source
from askvit.data.decoding import ImageDecodeError
from askvit.runtime.preprocess_config import PreprocessConfig


@dataclass(frozen=True)
class ResizedSource:
    """The images of `origin`, resized by `preprocessing`."""

    origin: Source
    preprocessing: PreprocessConfig
    encoded = True

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        for images in self.origin.read(rows):
            yield self.preprocessing(images) if isinstance(images, Tensor) else images

    def get_name(self, row: int) -> str:
        return self.origin.get_name(row)
