# Generated from the docstrings by `python tools/generate_api.py`.

from askvit import attacks as attacks
from askvit import models as models
from askvit.adaptive.bpda import BPDA as BPDA
from askvit.attacks.registry import AttackSpec
from askvit.attacks.registry import AttackSpecs
from askvit.data.examples import ExampleSet
from askvit.errors import InputError as InputError
from askvit.evaluation.audit.audit import Audit
from askvit.evaluation.audit.requirements import RequirementSpec
from askvit.evaluation.certify_result import Certification
from askvit.evaluation.result import Result
from askvit.explanation.explain import ImageInput
from askvit.inference.export import ExportResult
from askvit.inference.predict import Prediction
from askvit.models.loading import ModelSource
from askvit.models.loading import create_model as create_model
from askvit.models.loading import load as load
from askvit.models.metadata import Model
from askvit.report.comparison import compare as compare
from askvit.report.figure import Explanation
from askvit.storage.serialization import ProgressCallback
from askvit.storage.serialization import StrPath
from askvit.studies.request import DataLocations
from askvit.studies.request import Names
from askvit.studies.runner import Finding
from collections.abc import Callable
from collections.abc import Sequence
from os import PathLike
from typing import Any

__version__: str

def train(
    model: ModelSource | None = None,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    switches: dict[str, Any] | None = None,
    progress: ProgressCallback = ...,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
    recipe: str = 'default',
    epochs: float | None = None,
    minutes: float | None = None,
    objective: str | None = None,
    attack_steps: int | None = None,
    attack: str | None = None,
    adversarial_share: float | None = None,
    trades_beta: float | None = None,
    sigma: float | None = None,
    eps_warmup: float | None = None,
    guard: bool | None = None,
    optimiser: str | None = None,
    lr: float | None = None,
    schedule: str | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    ema: float | None = None,
    shift: bool | None = None,
    flip: bool | None = None,
    patch_crop: bool | None = None,
    patch_noise: bool | None = None,
    patch_flip: bool | None = None,
    cutmix: float | None = None,
    label_smoothing: float | None = None,
    awp: float | None = None,
    balance: bool | None = None,
    freeze_batch_norm: bool | None = None,
    loss: str | Callable[..., Any] | None = None,
    transform: str | Callable[..., Any] | None = None,
    examples: StrPath | None = None,
    accumulate: int = 1,
    compile: bool | None = None,
    tensorboard: bool = False,
) -> Model:
    """Train a model adversarially, and write a run directory.

    The same call resumes an unfinished run. Under `torchrun`, all processes must make this call.

    Args:
        model: A registered name (ask_vit_nano by default), a run directory, timm:NAME, hf:ORG/NAME, file.py:function,
            or a module. A module is trained in place.
        data: A path to labeled images, the name of a data set, a torch Dataset, or a pair of images and labels.
        out: The run directory. By default one under runs/ that is named after the arguments.
        config: A TOML file of arguments. Those of this call take precedence.
        switches: Constructor keywords of the network, such as `{"mixer": "se"}`.
        progress: Called with a status line and the completed fraction.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one step, over all processes. By default it follows from the image count and the
            model's size.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.
        recipe: Sets the options that are left out: default, or a paper's settings, ask-vit or resnet-se-vit.
        epochs: The budget in passes over the training images. The default recipe has 10.
        minutes: The budget in minutes, instead of epochs. It excludes reading the images, compilation and the last
            validation.
        objective: The training method: n-fgsm (one attack step), pgd, trades, nuat, mixed (attacks a fraction of
            each batch) or plain; for `askvit certify`, gaussian (adds noise) or smooth-adv (adds noise, and attacks
            under it). A pretrained model is hardened on fewer than 2,048 images of imbalanced classes with two
            steps of trades by default. The default recipe has 'n-fgsm'.
        attack_steps: Attack steps for each batch. By default the objective's own number. More than 1 turns n-fgsm
            into pgd.
        attack: The attack of the mixed objective, written as for `askvit attack`. The default recipe has
            'pgd:steps=10'.
        adversarial_share: The fraction of each batch that the mixed objective attacks. The default recipe has 0.2.
        trades_beta: The weight of the KL divergence in the TRADES loss. The default recipe has 6.0.
        sigma: The standard deviation of the Gaussian noise of the gaussian and smooth-adv objectives, for pixels in
            0..1. The default recipe has 0.25.
        eps_warmup: The fraction of the run over which eps rises from 0. The default recipe has 0.25.
        guard: On catastrophic overfitting, roll back to the best weights and use a stronger attack. The default
            recipe has True.
        optimiser: muon, adamw or adam. The default recipe has 'muon'.
        lr: The peak learning rate. By default it depends on the optimizer, and is lower for trained initial
            weights.
        schedule: The learning rate schedule: linear, cosine or step. The default recipe has 'linear'.
        weight_decay: The weight decay of the matrices and convolutions. The default recipe has 0.05.
        clip: The maximum gradient norm; 0 for no clipping. The default recipe has 1.0.
        ema: Keep an exponential moving average of the weights over about this fraction of the run, such as 0.05.
        shift: Shift images at random, by up to a sixteenth of their size. The default recipe has True.
        flip: Flip images horizontally at random. By default on for color images only: turn it off for text and
            signs.
        patch_crop: Crop and resize individual patches at random, as ASK-ViT does.
        patch_noise: Add noise to individual patches at random, as ASK-ViT does.
        patch_flip: Flip individual patches at random, as ASK-ViT does.
        cutmix: The probability that a box of an image is replaced by another image's, with the labels mixed by area
            (CutMix).
        label_smoothing: The fraction of each label's probability that is spread over all classes, such as 0.1.
        awp: The size of an adversarial weight perturbation (AWP), relative to each layer's norm, such as 0.005.
        balance: Sample the classes equally often, and validate by balanced accuracy. By default on if the largest
            class has 1.5 times the images of the smallest, or more.
        freeze_batch_norm: Keep BatchNorm's running statistics, and normalize with them in training too. By default
            on for trained initial weights and fewer than 2,048 training images.
        loss: Your own loss instead of cross-entropy, as file.py:function or, in Python, a function of (logits,
            labels).
        transform: Your own augmentation, as file.py:function or, in Python, a function of images (N, C, H, W) in
            0..1.
        examples: An example set, written by `askvit attack --split train`, to mix into the training images.
        accumulate: Accumulate the gradient over this many microbatches of each batch, to save memory.
        compile: Use torch.compile, and stop if it fails. By default only long runs try it, and they fall back to
            eager mode.
        tensorboard: Also write the curves for TensorBoard, into the run directory.

    Returns:
        The model in eval mode, with the weights of its best validation.

    Raises:
        InputError: If an argument is invalid, `out` holds a finished or different run or cannot be written, the loss
            stays non-finite, the model collapses into a single class, or `compile=True` fails.
        KeyboardInterrupt: If Ctrl-C stopped the run. It is saved first.
    """

def evaluate(
    model: ModelSource,
    data: Any = None,
    *,
    attacks: AttackSpecs | None = None,
    transfer_from: ModelSource | None = None,
    prior: ModelSource | None = None,
    max_queries: int | None = None,
    out: str | PathLike[str] | None = None,
    keep_examples: bool = False,
    sharded: bool = False,
    progress: ProgressCallback = ...,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
    limit: int | None = None,
    first: int | None = None,
    target: str | int | None = None,
    restrict_classes: bool | None = None,
    eot_samples: int | None = None,
) -> Result:
    """Measure the accuracy of `model` on `data`, clean and under attack.

    Args:
        model: A module, a run directory, a function that returns scores or labels, or anything else that
            `askvit.load` takes.
        data: A path, the name of a data set, a pair of images and labels, a torch dataset, or an example set. By
            default the data that the model was trained on, without its training images.
        attacks: Names, `Attack` objects or functions. By default "verdict", or "pgd" with `transfer_from` or `target`.
        transfer_from: The model to make the examples on. The result then has a `transfer_accuracy`, and no
            `robust_accuracy`. For a function without gradients, the examples start a direct search instead.
        prior: A model with gradients, for the attacks that use a surrogate.
        max_queries: For a function, the number of images that it may be called on in total.
        out: The directory for result.json and report.html. An interrupted evaluation resumes from it.
        keep_examples: Keep the examples in memory, as the result's `adversarial_images`.
        sharded: Share the images among the processes of `torchrun`, which must all make this call.
        progress: Called with a description and the fraction done.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.
        limit: Use a seeded sample of this many images, stratified by class.
        first: Use this many leading images, as published results do.
        target: The target class, by name or index; or 'random' for a random wrong class for each image.
        restrict_classes: Predict among the data's classes only. By default on for ImageNet-A, ImageNet-R and mini-
            ImageNet alone.
        eot_samples: For a model with random outputs, the draws that an attack averages in each step (EOT). By
            default 20.

    Returns:
        The accuracies, the outcome for each image, and whether the measurement is reliable.

    Raises:
        InputError: If the model, the data or an option is invalid, or if `out` is in use or holds another evaluation.
    """

def audit(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    minutes: float = 10,
    require_clean: float | None = None,
    require_robust: RequirementSpec | None = None,
    require_class_robust: RequirementSpec | None = None,
    start_time: float | None = None,
    progress: ProgressCallback = ...,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
    limit: int | None = None,
    first: int | None = None,
    target: str | int | None = None,
    restrict_classes: bool | None = None,
    eot_samples: int | None = None,
) -> Audit:
    """Measure the accuracy of `model` under every threat model, each on as many images as fit into `minutes`.

    Args:
        model: Anything that `evaluate` takes.
        data: Anything that `evaluate` takes, except an example set.
        out: The directory for audit.json, report.html and each evaluation. An unfinished audit resumes from it.
        minutes: The time limit of this call. It decides the sample sizes, and never the strength of an attack.
        require_clean: The fraction that the 95% confidence interval of the clean accuracy must start at or above.
        require_robust: The same for every threat model, or a dict of such fractions by name. It also requires a
            reliable result.
        require_class_robust: The same for every class.
        start_time: The value of `time.monotonic()` from which `minutes` count. By default the time of this call.
        progress: Called with a description and the fraction of `minutes` that has passed.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.
        limit: Use a seeded sample of this many images, stratified by class.
        first: Use this many leading images, as published results do.
        target: The target class, by name or index; or 'random' for a random wrong class for each image.
        restrict_classes: Predict among the data's classes only. By default on for ImageNet-A, ImageNet-R and mini-
            ImageNet alone.
        eot_samples: For a model with random outputs, the draws that an attack averages in each step (EOT). By
            default 20.

    Returns:
        The results by name, the threat models that were not tested, and the outcome of each requirement.

    Raises:
        InputError: If the model, the data or an option is invalid, or if `out` is in use or holds another audit.
    """

def attack(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str],
    attacks: AttackSpecs | None = None,
    prior: ModelSource | None = None,
    progress: ProgressCallback = ...,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
    limit: int | None = None,
    first: int | None = None,
    target: str | int | None = None,
    restrict_classes: bool | None = None,
    eot_samples: int | None = None,
) -> ExampleSet:
    """Attack every image without early stopping, and write the adversarial examples to `out` as 8-bit PNG files.

    Each example is verified again after it is quantized.

    Args:
        model: The source model: a module, a run directory, or anything else that `askvit.load` takes.
        data: The images, as for `evaluate`. By default the model's own data, without its training images.
        out: A directory that is empty or does not exist.
        attacks: Names, `Attack` objects or functions. By default "pgd". "verdict" breaks the most images of this model.
        prior: A model with gradients, for the attacks that use a surrogate.
        progress: Called with a description and the fraction done.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.
        limit: Use a seeded sample of this many images, stratified by class.
        first: Use this many leading images, as published results do.
        target: The target class, by name or index; or 'random' for a random wrong class for each image.
        restrict_classes: Predict among the data's classes only. By default on for ImageNet-A, ImageNet-R and mini-
            ImageNet alone.
        eot_samples: For a model with random outputs, the draws that an attack averages in each step (EOT). By
            default 20.

    Returns:
        The example set in `out`, which `evaluate` and `train` can read.

    Raises:
        InputError: If the model, the data or an option is invalid, if `eps` is below 1/255, or if `out` is in use or
            not empty.
    """

def certify(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    sharded: bool = False,
    progress: ProgressCallback = ...,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
    limit: int | None = None,
    first: int | None = None,
    target: str | int | None = None,
    restrict_classes: bool | None = None,
    eot_samples: int | None = None,
    sigma: float | None = None,
    alpha: float = 0.001,
    samples: int = 50000,
    early_stop: bool = True,
    attack_steps: int = 10,
) -> Certification:
    """Prove a lower bound on the L2 robust accuracy of the smoothed classifier of `model`, by randomized smoothing.

    The smoothed classifier returns the class that `model` predicts most often under Gaussian noise. The certificates
    hold for it, and not for `model` itself. `askvit.load(model, sigma=...)` returns it.

    Args:
        model: The base model: a module, a run directory, or anything else that `askvit.load` takes.
        data: The images, as for `evaluate`. By default the model's own data, without its training images.
        out: The directory for certificate.json and certificate.html. An interrupted call resumes from it.
        sharded: Share the images among the processes of `torchrun`, which must all make this call.
        progress: Called with a description and the fraction done.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: The L2 radius to certify, for pixels in 0..1, or several such as 0.25,0.5. By default sigma and twice
            sigma.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.
        limit: Use a seeded sample of this many images, stratified by class.
        first: Use this many leading images, as published results do.
        target: The target class, by name or index; or 'random' for a random wrong class for each image.
        restrict_classes: Predict among the data's classes only. By default on for ImageNet-A, ImageNet-R and mini-
            ImageNet alone.
        eot_samples: For a model with random outputs, the draws that an attack averages in each step (EOT). By
            default 20.
        sigma: The standard deviation of the noise, for pixels in 0..1. By default the one that the model was
            trained with.
        alpha: The maximum probability that an image's certificate is false, over all radii together.
        samples: The maximum number of noisy copies of an image. More of them certify a few more images, and larger
            radii.
        early_stop: Stop sampling an image once every radius is decided. Without it, each image gets all the
            samples.
        attack_steps: Steps of the attack on the smoothed classifier, which gives the upper bound; 0 for no attack.

    Returns:
        Each image's certificate, the certified accuracy, and the smoothed classifier's accuracy under attack.

    Raises:
        InputError: If the model, the data or an option is invalid, if the model's output for an image depends on its
            batch, or if `out` is in use or holds another certification.
    """

def predict(
    model: ModelSource,
    images: StrPath | Sequence[StrPath],
    *,
    out: StrPath | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    smoothed: bool = False,
    sigma: float | None = None,
    samples: int = 1000,
    alpha: float = 0.001,
) -> list[Prediction]:
    """Predict the most probable class of each image file.

    Args:
        model: A module, a run directory, or anything else that `askvit.load` takes.
        images: The path of an image file or of a directory, or several such paths.
        out: A new file to write the predictions to, as CSV.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        smoothed: Predict with the smoothed classifier, which is the one that `askvit certify` certifies. It may
            abstain.
        sigma: The standard deviation of its noise, which implies smoothed. By default the one of the model's
            training.
        samples: The maximum number of noisy copies of an image, after which the smoothed classifier abstains.
        alpha: The maximum probability that the smoothed classifier returns a class that is not its most probable
            one.

    Returns:
        For each file, its `file`, `class_name` and `probability`, and the `description` of an ImageNet class. The
        smoothed classifier gives the fraction of the votes as `probability`, and may give "(abstained)" as the class.

    Raises:
        InputError: If the model is untrained, `out` exists, or a file is unreadable without `skip_unreadable`.
    """

def explain(
    model: ModelSource | Sequence[ModelSource],
    image: ImageInput,
    *,
    views: str | Sequence[str] | None = None,
    block: int = ...,
    attack: AttackSpec | None = None,
    adversarial: ImageInput | None = None,
    out: str | PathLike[str] | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
) -> list[Explanation]:
    """Visualize a model's attention and feature maps on an image and on an adversarial example of it.

    Args:
        model: A model as `askvit.load` takes it, or a list of models.
        image: An image file, or a tensor (C, H, W) in [0, 1].
        views: Any of "attention", "features", "cam", "block", "branches" and "projection", in a sequence or
            separated by commas. By default, all that apply to the model.
        block: The block that "attention", "block" and "projection" show, counted from 1 or backwards from -1.
        attack: The attack that generates the example on each model. By default "pgd" under a norm, and otherwise
            "verdict". With `eps=0` there is no example.
        adversarial: An example to show for every model, instead of running `attack`.
        out: A new .png, .pdf or .svg file for the figure. By default, nothing is written.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.

    Returns:
        One `Explanation` for each model.

    Raises:
        InputError: If an argument is invalid, `out` exists, or none of `views` applies to any model.
    """

def export(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str],
    weights: StrPath | None = None,
    weights_key: str | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    classes: StrPath | Sequence[str] | None = None,
    input_layout: str | None = None,
    input_range: str | None = None,
    output_name: str | None = None,
    skip_unreadable: bool = False,
    image_size: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    seed: int = 0,
    eps: str | float | Sequence[str | float] | None = None,
    norm: str | None = None,
    threat: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    split: str | None = None,
    layout: str | None = None,
    table: StrPath | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    precision: str = 'auto',
) -> ExportResult:
    """Write `model` as one ONNX or `torch.export` file, which takes any number of images with pixels in 0..1.

    It also holds the class names, the preprocessing, the threat model and the hashes of the training images.
    The file is written only if its logits agree with the model's, on clean and on adversarial images.

    Args:
        model: A module, a run directory, or anything else that `askvit.load` takes.
        data: The images to compare on, as for `evaluate`. By default the model's own data, or else random images.
        out: A new file whose name ends in .onnx, or in .pt2 for `torch.export`.
        weights: A checkpoint file or run directory to load into the model.
        weights_key: The entry of the checkpoint to load, such as model or model_ema. By default the EMA weights if
            it has them, and otherwise the one entry that matches the model.
        mean: The mean that your own model expects to be subtracted from pixels in 0..1, such as 0.485,0.456,0.406.
        std: The standard deviation that your own model expects the centered pixels to be divided by.
        classes: The names of your own model's outputs, in order: comma-separated, or as a file with one on each
            line.
        input_layout: The layout that an .onnx or .pt2 file takes: nchw or nhwc. By default its input shape decides.
        input_range: The pixel range that an .onnx or .pt2 file takes: 0..1 or 0..255. By default 0..255 for uint8,
            and else 0..1.
        output_name: The output of an .onnx or .pt2 file that holds the class scores, if it has several.
        skip_unreadable: Skip and list the images that cannot be decoded. By default they are an error before any
            work starts.
        image_size: The height and width, in pixels, that images are resized to, for a model that does not state its
            input size.
        batch_size: Images in one forward pass. By default it follows from the model's size and the device.
        device: Such as cpu or cuda:1. By default a GPU if there is one; a module passed in Python stays on its
            device.
        seed: The seed of all random number generators.
        eps: Epsilon, the maximum norm of a perturbation of pixels in 0..1, such as 8/255; 0 for no attack. By
            default the one that the model was trained for, or else the conventional one: 8/255 for linf and 0.5 for
            l2.
        norm: The norm of the threat model: linf, l2, l1, or l0, which counts pixels. By default the threat model
            that the model was trained for, or else linf.
        threat: A threat model with its settings, instead of a norm: patch:size=4, spatial:degrees=30:shift=3,
            corruptions, or your own transform as file.py:function.
        split: The split of the data to use: train, validation or test.
        layout: The layout of the data, where it is ambiguous: class-directories, split-directories, file-names,
            table, parquet, npz, idx, cifar, mini-imagenet-cache or cub. By default it is detected.
        table: The label table, as a path relative to the data directory; several are comma-separated. By default
            all that match.
        file_column: The table's column that names the images. Without a header, its number from 1. By default it is
            detected.
        label_column: The column that holds the labels, in a table or parquet file. By default it is detected.
        split_column: The column that holds the splits, or none to ignore it. By default it is detected.
        precision: auto, bf16 or fp32. Auto uses bf16 where the hardware has it. Results are always verified in full
            precision.

    Returns:
        The file's `path`, with the `max_logit_difference` and the `matching_prediction_count` of the comparison.

    Raises:
        InputError: If `out` exists or has another suffix, the model is untrained or cannot be exported, or the logits
            differ.
    """

def study(
    names: Names,
    data: DataLocations = None,
    *,
    out: StrPath = 'runs/studies',
    progress: ProgressCallback = ...,
    scale: str = 'small',
    eps: str | float | Sequence[str | float] | None = None,
    rows: list[str] | None = None,
    image_size: int | None = None,
    seeds: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
    imagenet_a: str | None = None,
    imagenet_r: str | None = None,
    device: str | None = None,
    workers: int = 1,
) -> list[Finding]:
    """Run the experiments behind tables of the papers, and write their tables and figures.

    Jobs that are already done under `out` are reused, so studies share runs and the same call resumes.

    Args:
        names: Study names, such as "ask-vit-3", "mixers" or "all", in a sequence or separated by commas.
        data: One or more dataset names or paths, to use instead of the scale's dataset.
        out: The output directory for runs, results and tables.
        progress: Called with a description and the completed fraction.
        scale: smoke (a test of seconds), small (reduced networks, 6 epochs) or paper (the papers' sizes and
            settings).
        eps: Epsilon of the Linf threat model. By default 8/255 for images of up to 32 pixels, and 4/255 for larger
            ones.
        rows: Only the rows with this label, or with this before or after the label's comma, such as SK or plain.
            May be repeated.
        image_size: The height and width, in pixels, that images are resized to below the paper scale. By default
            the data's, up to 84.
        seeds: Runs for each row. By default 3, or 1 at the smoke scale.
        epochs: Overrides the scale's epochs in every run.
        batch_size: Overrides the recipe's batch size in every run.
        limit: Evaluate on a stratified sample of this many test images, instead of the scale's number.
        imagenet_a: The directory of ImageNet-A. Without it, that column is marked as not run.
        imagenet_r: The directory of ImageNet-R. Without it, that column is marked as not run.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
        workers: Concurrent jobs, each in its own process. GPUs are assigned round-robin, and small networks can
            share one.

    Returns:
        One `Finding` for each study and dataset.

    Raises:
        InputError: If a name or an option is invalid, or `out` is in use or has runs on different images under
            the same dataset name.
    """
