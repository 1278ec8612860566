"""The options that the command line and the Python functions share. This module imports no torch.

The docstring under a field is its entry in the command line's help and in the API reference.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any, Self

from askvit.errors import InputError, format_option, require_choice, require_fraction, require_positive, require_type

DATA_OPTIONS = ("layout", "table", "file_column", "label_column", "split_column")
DEFAULT_ALPHA = 0.001
DEFAULT_PREDICTION_SAMPLES = 1000
MAX_EMA_HORIZON = 0.5  # a larger value is most likely a decay


class _KeywordValidator:
    """Turns an unknown keyword into an InputError that suggests the nearest option."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        for name in keywords:
            require_choice("option", name, getattr(cls, "__dataclass_fields__", {}))
        return super().__new__(cls)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(_KeywordValidator):
    weights: str | None = None
    """A checkpoint file or run directory to load into the model."""
    weights_key: str | None = None
    """The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if it has them, and
    otherwise the one entry that matches the model."""
    mean: str | None = None
    """The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406."""
    std: str | None = None
    """The standard deviation that your own model expects the centered pixels to be divided by."""
    classes: str | None = None
    """The names of your own model's outputs, in order: comma-separated, or as a file with one on each line."""
    input_layout: str | None = None
    """The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides."""
    input_range: str | None = None
    """The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8, and else 0..1."""
    output_name: str | None = None
    """The output of an .onnx or .pt2 file that holds the class scores, if it has several."""
    skip_unreadable: bool = False
    """Skip and list the images that cannot be decoded. By default they are an error before any work starts."""
    image_size: int | None = None
    """The height and width, in pixels, that images are resized to, for a model that does not state its input size."""
    batch_size: int | None = None
    """Images in one forward pass. By default it follows from the model's size and the device."""
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its device."""
    seed: int = 0
    """The seed of all random number generators."""

    def __post_init__(self) -> None:
        require_positive(image_size=self.image_size, batch_size=self.batch_size)


@dataclass(frozen=True, kw_only=True)
class ThreatOptions(ModelOptions):
    eps: str | float | None = None
    """Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By default the one
    that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for l2."""
    norm: str | None = None
    """The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model that the
    model was trained for, or else linf."""
    threat: str | None = None
    """A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3, corruptions, or
    your own transform as file.py:function."""
    split: str | None = None
    """The split of the data to use: train, validation or test."""
    layout: str | None = None
    """The layout of the data, where it is ambiguous: class-directories, split-directories, file-names, table, parquet,
    npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected."""
    table: str | None = None
    """The label table, as a path relative to the data directory; several are comma-separated. By default all that
    match."""
    file_column: str | None = None
    """The table's column that names the images. Without a header, its number from 1. By default it is detected."""
    label_column: str | None = None
    """The column that holds the labels, in a table or parquet file. By default it is detected."""
    split_column: str | None = None
    """The column that holds the splits, or none to ignore it. By default it is detected."""
    precision: str = "auto"
    """auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full precision."""

    def get_data_options(self) -> dict[str, str]:
        """Return the options that decide how the data is read, without those left at their defaults."""
        return {name: str(value) for name in DATA_OPTIONS if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class AttackOptions(ThreatOptions):
    limit: int | None = None
    """Use a seeded sample of this many images, stratified by class."""
    first: int | None = None
    """Use this many leading images, as published results do."""
    target: str | int | None = None
    """The target class, by name or index; or 'random' for a random wrong class for each image."""
    restrict_classes: bool | None = None
    """Predict among the data's classes only. By default on for ImageNet-A, ImageNet-R and mini-ImageNet alone."""
    eot_samples: int | None = None
    """For a model with random outputs, the draws that an attack averages in each step (EOT). By default 20."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(limit=self.limit, first=self.first, eot_samples=self.eot_samples)
        _require_exclusive(limit=self.limit, first=self.first)


@dataclass(frozen=True, kw_only=True)
class CertifyOptions(AttackOptions):
    eps: str | float | None = None
    """The L2 radius to certify, for pixels in 0..1, or several such as 0.25,0.5. By default sigma and twice sigma."""
    sigma: float | None = None
    """The standard deviation of the noise, for pixels in 0..1. By default the one that the model was trained with."""
    alpha: float = DEFAULT_ALPHA
    """The maximum probability that an image's certificate is false, over all radii together."""
    samples: int = 50_000
    """The maximum number of noisy copies of an image. More of them certify a few more images, and larger radii."""
    early_stop: bool = True
    """Stop sampling an image once every radius is decided. Without it, each image gets all the samples."""
    attack_steps: int = 10
    """Steps of the attack on the smoothed classifier, which gives the upper bound; 0 for no attack."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_smoothing(self.sigma, self.samples, self.alpha)
        require_positive(attack_steps=require_type("attack_steps", self.attack_steps, int) or None)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ModelOptions):
    smoothed: bool = False
    """Predict with the smoothed classifier, which is the one that `askvit certify` certifies. It may abstain."""
    sigma: float | None = None
    """The standard deviation of its noise, which implies smoothed. By default the one of the model's training."""
    samples: int = DEFAULT_PREDICTION_SAMPLES
    """The maximum number of noisy copies of an image, after which the smoothed classifier abstains."""
    alpha: float = DEFAULT_ALPHA
    """The maximum probability that the smoothed classifier returns a class that is not its most probable one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_smoothing(self.sigma, self.samples, self.alpha)


@dataclass(frozen=True, kw_only=True)
class CallOptions(_KeywordValidator):
    """The keywords of `attack(model, images, labels)`."""

    eps: str | float | None = None
    """The budget, as for `evaluate`."""
    norm: str | None = None
    """The norm, as for `evaluate`."""
    threat: Any = None
    """A threat model instead of a norm, as for `evaluate`."""
    targets: Any = None
    """The target class of each image, for a targeted attack."""
    seed: int | None = None
    """By default it is drawn from torch's global generator, so that successive calls differ."""
    stop_early: bool = False
    """Stop attacking an image once it is misclassified. That is faster, but gives weaker examples for training."""
    prior: Any = None
    """A model with gradients, for the attacks that use a surrogate."""
    eot_samples: int | None = None
    """For a model with random outputs, the draws that are averaged in each step. By default 20."""
    batch_size: int | None = None
    """Images in one forward pass. By default it follows from the model's size and the device."""
    precision: str = "auto"
    """auto, bf16 or fp32, for the search."""

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size, eot_samples=self.eot_samples)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training hyperparameters, with the values of the default recipe. `TrainOptions` describes each field.

    `training.recipes.complete_recipe` derives `batch_size`, `attack_steps`, `lr` and the flags that are None. The
    field names are keys of stored checkpoints, and the default of a new field must disable it.
    """

    epochs: float | None = 10
    minutes: float | None = None
    batch_size: int = 0
    objective: str = "n-fgsm"
    attack_steps: int = 0
    attack: str = "pgd:steps=10"
    adversarial_share: float = 0.2
    trades_beta: float = 6.0
    sigma: float = 0.25
    eps_warmup: float = 0.25
    guard: bool = True
    optimiser: str = "muon"
    lr: float = 0.0
    schedule: str = "linear"
    weight_decay: float = 0.05
    clip: float = 1.0
    ema: float = 0.0
    shift: bool = True
    flip: bool | None = None
    patch_crop: bool = False
    patch_noise: bool = False
    patch_flip: bool = False
    cutmix: float = 0.0
    label_smoothing: float = 0.0
    awp: float = 0.0
    balance: bool | None = None
    freeze_batch_norm: bool | None = None


# For the help and the API reference: the values that the default recipe sets.
RECIPE_DEFAULTS = {name: value for name, value in asdict(Recipe()).items() if value}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ThreatOptions):
    """An option that is None takes its value from the recipe."""

    batch_size: int | None = None
    """Images in one step, over all processes. By default it follows from the image count and the model's size."""
    recipe: str = "default"
    """Sets the options that are left out: default, or a paper's settings, ask-vit or resnet-se-vit."""
    epochs: float | None = None
    """The budget in passes over the training images."""
    minutes: float | None = None
    """The budget in minutes, instead of epochs. It excludes reading the images, compilation and the last validation."""
    objective: str | None = None
    """The training method: n-fgsm (one attack step), pgd, trades, nuat, mixed (attacks a fraction of each batch) or
    plain; for `askvit certify`, gaussian (adds noise) or smooth-adv (adds noise, and attacks under it). A pretrained
    model is hardened on fewer than 2,048 images of imbalanced classes with two steps of trades by default."""
    attack_steps: int | None = None
    """Attack steps for each batch. By default the objective's own number. More than 1 turns n-fgsm into pgd."""
    attack: str | None = None
    """The attack of the mixed objective, written as for `askvit attack`."""
    adversarial_share: float | None = None
    """The fraction of each batch that the mixed objective attacks."""
    trades_beta: float | None = None
    """The weight of the KL divergence in the TRADES loss."""
    sigma: float | None = None
    """The standard deviation of the Gaussian noise of the gaussian and smooth-adv objectives, for pixels in 0..1."""
    eps_warmup: float | None = None
    """The fraction of the run over which eps rises from 0."""
    guard: bool | None = None
    """On catastrophic overfitting, roll back to the best weights and use a stronger attack."""
    optimiser: str | None = None
    """muon, adamw or adam."""
    lr: float | None = None
    """The peak learning rate. By default it depends on the optimizer, and is lower for trained initial weights."""
    schedule: str | None = None
    """The learning rate schedule: linear, cosine or step."""
    weight_decay: float | None = None
    """The weight decay of the matrices and convolutions."""
    clip: float | None = None
    """The maximum gradient norm; 0 for no clipping."""
    ema: float | None = None
    """Keep an exponential moving average of the weights over about this fraction of the run, such as 0.05."""
    shift: bool | None = None
    """Shift images at random, by up to a sixteenth of their size."""
    flip: bool | None = None
    """Flip images horizontally at random. By default on for color images only: turn it off for text and signs."""
    patch_crop: bool | None = None
    """Crop and resize individual patches at random, as ASK-ViT does."""
    patch_noise: bool | None = None
    """Add noise to individual patches at random, as ASK-ViT does."""
    patch_flip: bool | None = None
    """Flip individual patches at random, as ASK-ViT does."""
    cutmix: float | None = None
    """The probability that a box of an image is replaced by another image's, with the labels mixed by area (CutMix)."""
    label_smoothing: float | None = None
    """The fraction of each label's probability that is spread over all classes, such as 0.1."""
    awp: float | None = None
    """The size of an adversarial weight perturbation (AWP), relative to each layer's norm, such as 0.005."""
    balance: bool | None = None
    """Sample the classes equally often, and validate by balanced accuracy. By default on if the largest class has 1.5
    times the images of the smallest, or more."""
    freeze_batch_norm: bool | None = None
    """Keep BatchNorm's running statistics, and normalize with them in training too. By default on for trained initial
    weights and fewer than 2,048 training images."""
    loss: str | None = None
    """Your own loss instead of cross-entropy, as file.py:function or, in Python, a function of (logits, labels)."""
    transform: str | None = None
    """Your own augmentation, as file.py:function or, in Python, a function of images (N, C, H, W) in 0..1."""
    examples: str | None = None
    """An example set, written by `askvit attack --split train`, to mix into the training images."""
    accumulate: int = 1
    """Accumulate the gradient over this many microbatches of each batch, to save memory."""
    compile: bool | None = None
    """Use torch.compile, and stop if it fails. By default only long runs try it, and they fall back to eager mode."""
    tensorboard: bool = False
    """Also write the curves for TensorBoard, into the run directory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(epochs=self.epochs, minutes=self.minutes, attack_steps=self.attack_steps, lr=self.lr)
        require_positive(accumulate=self.accumulate, adversarial_share=self.adversarial_share, sigma=self.sigma)
        for name in ("weight_decay", "clip", "trades_beta", "awp"):
            require_positive(**{name: getattr(self, name) or None})  # 0 disables these
        for name in ("adversarial_share", "eps_warmup", "ema", "cutmix", "label_smoothing"):
            require_fraction(name, getattr(self, name) or 0)
        if self.ema and self.ema > MAX_EMA_HORIZON:
            raise InputError(
                f"{format_option('ema', self.ema)} is above {MAX_EMA_HORIZON}. It is a fraction of the run, such as "
                "0.05, and not a decay."
            )
        _require_exclusive(epochs=self.epochs, minutes=self.minutes)

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON values. Python callers may also pass paths, devices and NumPy numbers."""
        values: dict[str, Any] = json.loads(json.dumps(asdict(self), default=str))
        return values


@dataclass(frozen=True, kw_only=True)
class StudyOptions(_KeywordValidator):
    scale: str = "small"
    """smoke (a test of seconds), small (reduced networks, 6 epochs) or paper (the papers' sizes and settings)."""
    eps: str | float | None = None
    """Epsilon of the Linf threat model. By default 8/255 for images of up to 32 pixels, and 4/255 for larger ones."""
    rows: list[str] | None = None
    """Only the rows with this label, or with this before or after the label's comma, such as SK or plain. May be
    repeated."""
    image_size: int | None = None
    """The height and width, in pixels, that images are resized to below the paper scale. By default the data's, up to
    84."""
    seeds: int | None = None
    """Runs for each row. By default 3, or 1 at the smoke scale."""
    epochs: float | None = None
    """Overrides the scale's epochs in every run."""
    batch_size: int | None = None
    """Overrides the recipe's batch size in every run."""
    limit: int | None = None
    """Evaluate on a stratified sample of this many test images, instead of the scale's number."""
    imagenet_a: str | None = None
    """The directory of ImageNet-A. Without it, that column is marked as not run."""
    imagenet_r: str | None = None
    """The directory of ImageNet-R. Without it, that column is marked as not run."""
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one."""
    workers: int = 1
    """Concurrent jobs, each in its own process. GPUs are assigned round-robin, and small networks can share one."""

    def __post_init__(self) -> None:
        require_positive(image_size=self.image_size, seeds=self.seeds, epochs=self.epochs, batch_size=self.batch_size)
        require_positive(limit=self.limit, workers=self.workers)
        if self.image_size and self.scale == "paper":
            raise InputError(
                f"{format_option('scale', 'paper')} uses the papers' image sizes. Remove "
                f"{format_option('image_size', self.image_size)}."
            )


def parse_value(text: str) -> Any:
    """Return the value that `text` spells: 3, 0.5, 8/255, 0.5/255, true, 5,16,0 or a lowercased word."""
    text = text.strip()
    if "," in text:
        return tuple(parse_value(part) for part in text.strip("[]()").split(",") if part.strip())
    if text.lower() in ("true", "false", "on", "off"):
        return text.lower() in ("true", "on")
    try:
        if text.lstrip("-").isdecimal():
            return int(text)
        numerator, slash, denominator = text.replace(" ", "").partition("/")
        if not slash:
            return float(Fraction(numerator))
        return float(Fraction(numerator) / Fraction(denominator))
    except ValueError, ZeroDivisionError, OverflowError:
        return text.lower()


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """Return the keywords that `pairs` spell as name=value. Raise InputError for any other form."""
    settings = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not separator:
            raise InputError(f"Write settings as name=value, not {pair!r}.")
        settings[name.strip().replace("-", "_")] = parse_value(value)
    return settings


def _validate_smoothing(sigma: float | None, samples: int, alpha: float) -> None:
    require_positive(sigma=sigma, samples=require_type("samples", samples, int), alpha=alpha)
    if alpha >= 1:
        raise InputError(f"{format_option('alpha', alpha)} is a failure probability, and must be below 1.")


def _require_exclusive(**values: float | None) -> None:
    """Raise InputError if both of two options are set."""
    if all(values.values()):
        options = " and ".join(format_option(name, value) for name, value in values.items())
        raise InputError(f"{options} are mutually exclusive. Set one, not both.")
