"""The format in which an exported model takes its images: layout, range and dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from askvit.classifiers.layer_calls import record_layer_calls
from askvit.errors import InputError, format_option, get_first_line
from askvit.models.exported.options import INPUT_LAYOUTS, INPUT_SCALES, FileOptions
from askvit.models.identity import make_probe_images
from askvit.runtime.gradients import replace_gradient
from askvit.runtime.preprocess_config import PreprocessConfig, Shape

CHANNEL_COUNTS = (1, 3)
PROBE_SIZES = (64, 224, 32, 28, 256, 299, 384)  # tried in turn on a file that does not fix its image size
# Of what the first layer receives from black to white, relative to its magnitude or to 1. Pixels divided by 255 twice
# give 0.004, and at most 0.02 after a normalization.
MIN_INPUT_CONTRAST = 0.03


@dataclass(frozen=True)
class InputSignature:
    """What a file declares about its input. A size is None if it is dynamic."""

    sizes: tuple[int | None, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"({', '.join(str(size or '?') for size in self.sizes)})"


class InputEncoder(nn.Module):
    """Maps pixels (N, C, H, W) in [0, 1] to the values that a file takes. Those of a uint8 input remain floats.

    Raises:
        InputError: If the input is not a batch of images, or its layout is ambiguous or contradicts `options`.
    """

    def __init__(self, signature: InputSignature, options: FileOptions, preprocessing: PreprocessConfig | None) -> None:
        super().__init__()
        self.is_uint8 = signature.dtype == torch.uint8
        if not (self.is_uint8 or signature.dtype.is_floating_point):
            raise InputError(f"its input has the dtype {signature.dtype}, and not a float type or uint8.")
        if self.is_uint8 and options.input_range == "0..1":
            raise InputError(
                f"its input is uint8, which contradicts {format_option('input_range', options.input_range)}."
            )
        self.scale = INPUT_SCALES["0..255" if self.is_uint8 else options.input_range or "0..1"]

        sizes = signature.sizes[1:]
        self.has_channel_dim = len(sizes) == 3
        if len(sizes) == 2 and signature.sizes[0] != 3:  # (N, H, W), as opposed to one image (3, H, W)
            sizes = (1, *sizes)
        if len(sizes) != 3:
            raise InputError(f"its input has the shape {signature}, and not (N, C, H, W), (N, H, W, C) or (N, H, W).")
        self.layout = "nchw"
        is_own_export = preprocessing is not None and preprocessing.shape == sizes
        if self.has_channel_dim and (options.input_layout or not is_own_export):
            self.layout = _resolve_layout(signature, options.input_layout)
        self.image_shape = self._get_image_shape(sizes)

    def get_fixed_shape(self) -> Shape | None:
        channel_count, height, width = self.image_shape
        return (channel_count, height, width) if channel_count and height and width else None

    def find_probe_inputs(self, run_model: Callable[[Tensor], object], traced_sizes: Sequence[int] = ()) -> Tensor:
        """Return synthetic inputs on which `run_model` works. Dynamic sizes are found by trial, `traced_sizes` first.

        Raises:
            InputError: If it raises `RuntimeError` at every size.
        """
        channel_count, height, width = self.image_shape
        shapes = [(channel_count or count, height or size, width or size) for count in (3, 1) for size in PROBE_SIZES]
        if len(traced_sizes) == 3 and all(traced_sizes):
            shapes.insert(0, self._get_image_shape(traced_sizes))
        errors = []
        for shape in dict.fromkeys(shapes):
            probe_inputs: Tensor = self(make_probe_images(shape).float())
            try:
                run_model(probe_inputs)
            except RuntimeError as error:
                errors.append(f"it fails on images of shape {shape}: {get_first_line(error)}")
            else:
                return probe_inputs
        raise InputError(errors[0])

    def describe(self) -> list[str]:
        """Return the notes on how the input differs from (N, C, H, W) in [0, 1]."""
        notes = []
        if self.layout == "nhwc":
            notes.append("The file takes images as (N, H, W, C).")
        if self.is_uint8:
            notes.append(
                "The file takes uint8, so pixels are multiplied by 255 and rounded. eps applies before that rounding, "
                "which can move a pixel by a further 0.5/255."
            )
        elif self.scale != 1:
            notes.append(f"The file takes pixels in 0..{self.scale}.")
        return notes

    def forward(self, images: Tensor) -> Tensor:
        if any(size not in (None, actual) for size, actual in zip(self.image_shape, images.shape[1:], strict=True)):
            raise RuntimeError(f"the file's images have the shape {self.image_shape}")
        if self.scale != 1:
            images = images * self.scale
        if self.is_uint8:
            images = replace_gradient(images.round(), images)
        if not self.has_channel_dim:
            return images[:, 0]
        return images.permute(0, 2, 3, 1) if self.layout == "nhwc" else images

    def _get_image_shape[T](self, sizes: Sequence[T]) -> tuple[T, T, T]:
        """Return the `sizes` of one of the file's inputs in the order (C, H, W)."""
        first, second, third = sizes
        return (first, second, third) if self.layout == "nchw" else (third, first, second)


def require_unit_range(graph: nn.Module, input_sizes: Sequence[int]) -> None:
    """Raise `InputError` if the first convolution or linear layer of `graph` hardly tells inputs in [0, 1] apart."""
    stripes = (torch.arange(torch.Size(input_sizes).numel()) % 7 > 2).float().view(*input_sizes)
    layer_inputs = []
    for inputs in (torch.zeros_like(stripes), torch.ones_like(stripes), stripes):
        with record_layer_calls(graph) as calls:
            graph(inputs)
        layer_inputs += [call.input for call in calls if _takes_pixels(call.layer, inputs.numel())][:1]
    if len(layer_inputs) < 3:
        return
    lowest, highest = torch.stack(layer_inputs).aminmax(dim=0)
    if (highest - lowest).max() < MIN_INPUT_CONTRAST * highest.abs().max().clamp_min(1):
        raise InputError(
            "its own preprocessing makes black and white nearly equal for pixels in 0..1, so it seems to take 0..255. "
            f"Set {format_option('input_range', '0..255')}, or else {format_option('input_range', '0..1')}."
        )


def _takes_pixels(layer: nn.Module, pixel_count: int) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.in_channels in CHANNEL_COUNTS
    return isinstance(layer, nn.Linear) and layer.in_features == pixel_count


def _resolve_layout(signature: InputSignature, layout: str | None) -> str:
    channel_sizes = dict(zip(INPUT_LAYOUTS, (signature.sizes[1], signature.sizes[3]), strict=True))
    plausible_layouts = [name for name, size in channel_sizes.items() if size in CHANNEL_COUNTS]
    if layout and plausible_layouts and layout not in plausible_layouts and channel_sizes[layout]:
        raise InputError(f"its input shape {signature} contradicts {format_option('input_layout', layout)}.")
    if layout:
        return layout
    if len(plausible_layouts) > 1:
        raise InputError(
            f"its input shape {signature} could be (N, C, H, W) or (N, H, W, C). Set "
            f"{format_option('input_layout', 'nchw')} or {format_option('input_layout', 'nhwc')}."
        )
    if plausible_layouts:
        return plausible_layouts[0]
    first_size, last_size = channel_sizes.values()
    return "nhwc" if first_size and last_size and last_size < min(first_size, signature.sizes[2] or 0) else "nchw"
