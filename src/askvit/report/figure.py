"""Plots explanations: for each model, one row of panels for the clean image and one for the adversarial image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from textwrap import fill
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from askvit.storage.serialization import make_directory, write_atomically

FORMATS = (".png", ".pdf", ".svg")
PANEL_INCHES = 1.45
MAX_SIDE_BY_SIDE_PANELS = 3  # with up to this many panels, a model's two rows share one line of the figure
MAX_BAR_TICKS = 6
TEXT_STYLE: dict[str, Any] = {"fontsize": 8, "parse_math": False}


@dataclass(frozen=True)
class Panel:
    title: str
    values: Tensor  # (H, W), or one fraction for each bar
    kind: Literal["map", "overlay", "bars"] = "map"


@dataclass(frozen=True)
class PanelRow:
    image: Tensor  # (C, H, W), in [0, 1]
    caption: str
    panels: dict[str, Panel]  # by title


@dataclass(frozen=True)
class Explanation:
    model: str
    clean: PanelRow
    adversarial: PanelRow | None

    def get_rows(self) -> list[PanelRow]:
        return [row for row in (self.clean, self.adversarial) if row]


def write_figure(path: Path, explanations: Sequence[Explanation]) -> None:
    """Write the figure in the format that the suffix of `path` names."""
    panel_count = max(len(explanation.clean.panels) for explanation in explanations)
    rows_per_line = 1
    if panel_count <= MAX_SIDE_BY_SIDE_PANELS and all(explanation.adversarial for explanation in explanations):
        rows_per_line = 2
    rows = [(explanation, row) for explanation in explanations for row in explanation.get_rows()]
    line_count = len(rows) // rows_per_line
    column_count = (1 + panel_count) * rows_per_line

    size_inches = (PANEL_INCHES * column_count + 0.5, (PANEL_INCHES + 0.3) * line_count)
    figure = Figure(size_inches, dpi=130, layout="constrained")
    grid = figure.subplots(line_count, column_count, squeeze=False).reshape(len(rows), -1)
    for index, ((explanation, row), row_axes) in enumerate(zip(rows, grid, strict=True)):
        _draw_row(list(row_axes), row, explanation)
        if index % rows_per_line == 0:
            row_axes[0].set_ylabel(fill(explanation.model, 22, max_lines=3), **TEXT_STYLE)

    buffer = BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower())
    write_atomically(make_directory(path.parent) / path.name, buffer.getvalue())


def _draw_row(row_axes: Sequence[Axes], row: PanelRow, explanation: Explanation) -> None:
    image_axes, *panel_axes = row_axes
    _draw_image(image_axes, row.image)
    image_axes.set_title(fill(row.caption, 24, max_lines=2), **TEXT_STYLE)
    for axes, panel in zip(panel_axes, row.panels.values(), strict=False):
        axes.set_title(fill(panel.title, 24), **TEXT_STYLE)
        if panel.kind == "bars":
            _draw_bars(axes, panel.values)
        else:
            _draw_heatmap(axes, panel, row.image, _get_value_range(explanation, panel.title))
    for unused_axes in panel_axes[len(row.panels) :]:
        unused_axes.set_axis_off()


def _get_value_range(explanation: Explanation, title: str) -> tuple[float, float]:
    """Return one color scale for the clean and the adversarial panel, so that they can be compared."""
    heatmaps = [row.panels[title].values for row in explanation.get_rows()]
    return float(min(map(Tensor.min, heatmaps))), float(max(map(Tensor.max, heatmaps)))


def _draw_image(axes: Axes, image: Tensor, grayscale: bool = False) -> None:
    channel_count, height, width = image.shape
    pixels = image.mean(0) if grayscale or channel_count != 3 else image.permute(1, 2, 0)
    axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, extent=(0, width, 0, height))
    axes.set(xticks=[], yticks=[])


def _draw_bars(axes: Axes, fractions: Tensor) -> None:
    positions = range(1, len(fractions) + 1)
    tick_step = math.ceil(len(fractions) / MAX_BAR_TICKS)
    axes.bar(positions, fractions.numpy(), color="#1f7a68")
    axes.axhline(0.5, color="gray", linewidth=0.5)
    axes.set(ylim=(0, 1), xticks=positions[::tick_step], yticks=[0, 0.5, 1], box_aspect=1)
    axes.tick_params(labelsize=6, pad=1)


def _draw_heatmap(axes: Axes, panel: Panel, image: Tensor, value_range: tuple[float, float]) -> None:
    _draw_image(axes, image, grayscale=True)
    style: dict[str, Any] = {"interpolation": "nearest"}
    if panel.kind == "overlay":
        style = {"alpha": 0.6, "interpolation": "bilinear"}
    min_value, max_value = value_range
    extent = axes.images[0].get_extent()
    axes.imshow(panel.values.numpy(), cmap="inferno", vmin=min_value, vmax=max_value, extent=extent, **style)
