"""The options that say how to read an exported model."""

from dataclasses import dataclass

from askvit.errors import require_choice

INPUT_LAYOUTS = ("nchw", "nhwc")
INPUT_SCALES = {"0..1": 1, "0..255": 255}


@dataclass(frozen=True)
class FileOptions:
    """The fields are those of `ModelOptions`. None leaves a decision to what the file declares."""

    input_layout: str | None = None
    input_range: str | None = None
    output_name: str | None = None

    def __post_init__(self) -> None:
        if self.input_layout is not None:
            require_choice("input layout", self.input_layout, INPUT_LAYOUTS)
        if self.input_range is not None:
            require_choice("input range", self.input_range, INPUT_SCALES)
