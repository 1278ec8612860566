"""What a study is made of, and the three scales that it can run at."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

type Options = Mapping[str, Any]


@dataclass(frozen=True)
class ModelSpec:
    """A network, with its name and switches at each scale. A smaller scale stands a shrunken one in for it."""

    sizes: Mapping[str, tuple[str, Options]]
    side: int = 224  # of its images at the paper's scale
    multiple: int = 1  # its images' side must be a multiple of this

    def switched(self, **switches: Any) -> ModelSpec:
        return self.by_scale(**dict.fromkeys(self.sizes, switches))

    def by_scale(self, **switches: Options) -> ModelSpec:
        sizes = {scale: (name, {**old, **switches.get(scale, {})}) for scale, (name, old) in self.sizes.items()}
        return replace(self, sizes=sizes)


@dataclass(frozen=True)
class Row:
    label: str
    net: ModelSpec
    training: Options = field(default_factory=dict)  # beyond the scale's options
    printed: tuple[float, ...] = ()  # the paper's values, for the study's `printed_columns` on each data set in turn
    against: str | None = None  # the label of the row that it is tested against

    @property
    def names(self) -> set[str]:
        return {self.label.lower(), *self.label.lower().split(", ")}


@dataclass(frozen=True)
class Figure:
    title: str
    rows: tuple[str, ...]  # labels
    views: str
    attack: str  # the column whose example is shown
    blocks: tuple[int, ...] = (-1,)


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    recipe: str  # at the paper's scale
    columns: tuple[str, ...]  # attacks, and names in NATURAL
    rows: tuple[Row, ...]
    figures: tuple[Figure, ...] = ()
    data: tuple[str, ...] = ()  # if the paper used other data than mini-ImageNet
    prints_clean: bool = False

    @property
    def printed_columns(self) -> tuple[str, ...]:
        return ("clean",) * self.prints_clean + self.columns

    def narrowed(self, names: Set[str]) -> Study:
        """To the rows that answer to one of `names`. Baselines and figures lose the other rows too."""
        labels = {row.label for row in self.rows if row.names & names}
        rows = (row if row.against in labels else replace(row, against=None) for row in self.rows)
        figures = (replace(figure, rows=tuple(filter(labels.__contains__, figure.rows))) for figure in self.figures)
        return replace(
            self,
            rows=tuple(row for row in rows if row.label in labels),
            figures=tuple(figure for figure in figures if figure.rows),
        )


@dataclass(frozen=True)
class Scale:
    data: str
    seeds: int
    training: Options
    images: int | None  # of the test split; None for all
    costly_images: int | None  # for the attacks in COSTLY
    queries: int
    attacks: Options = field(default_factory=dict)  # settings that differ from the attacks' defaults


TITLES = {
    "fgsm": "FGSM",
    "bim": "BIM",
    "pgd": "PGD",
    "cw": "C&W",
    "deepfool": "DeepFool",
    "di2fgsm": "DI2-FGSM",
    "mdi2fgsm": "M-DI2-FGSM",
    "rgf": "RGF",
    "prgf": "P-RGF",
    "parsimonious": "Parsimonious",
}
NATURAL = {"imagenet_a": "ImageNet-A", "imagenet_r": "ImageNet-R"}
UNDER_L2, QUERYING = ("cw", "deepfool"), ("rgf", "prgf", "parsimonious")
COSTLY = UNDER_L2 + QUERYING

BRIEF = dict.fromkeys(("bim", "pgd", "di2fgsm", "mdi2fgsm", "deepfool"), "steps=2") | {
    "cw": "rounds=2:steps=3:first_c=1"
}
SCALES = {
    "smoke": Scale("digits", 1, {"epochs": 0.2, "attack": "pgd:steps=2"}, 8, 4, 70, BRIEF),
    "small": Scale("cifar10", 3, {"epochs": 6.0}, 1000, 200, 1000, {"cw": "rounds=6:steps=100:first_c=0.1"}),
    "paper": Scale("mini-imagenet", 3, {}, None, None, 10_000),
}

# How a row is trained. The papers' own recipes supply everything else at the paper's scale, and the default elsewhere.
PLAIN: Options = {"objective": "plain"}
MIXED: Options = {"objective": "mixed"}
ADVERSARIAL: Options = {"objective": "n-fgsm", "eps_warmup": 0.25, "guard": True}
