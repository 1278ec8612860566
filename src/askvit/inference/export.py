"""`askvit.export`: a model as one ONNX or `torch.export` file, checked against the original."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from askvit.attacks import PGD, Square
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.classifiers.wrapping import wrap_classifier
from askvit.errors import InputError, format_option, get_first_line
from askvit.evaluation.context import EvaluationContext, open_evaluation_context
from askvit.models.exported.loading import require_onnx_packages
from askvit.models.exported.module import require_source_network
from askvit.models.exported.record import ONNX_KEY, PT2_MEMBER, make_record
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model
from askvit.options import AttackOptions, ThreatOptions
from askvit.pipeline.model_loading import LOAD_OPTIONS, open_trained_model
from askvit.runtime.eval_mode import switch_to_eval_mode
from askvit.runtime.rng import make_generator
from askvit.storage.serialization import ignore_progress, make_directory, require_new_path, write_atomically
from askvit.threat_models.lp import L2, Linf
from askvit.threat_models.registry import make_threat_model

SAMPLE_COUNT = 16
LOGIT_TOLERANCE = 1e-3  # relative to the range of the logits
RANDOM_GRID_SIZE = 7  # random images consist of this many blocks along each edge
type ExportedFile = tuple[bytes, Callable[[Tensor], Tensor]]  # a file's content, and the model as read back from it


@dataclass(frozen=True)
class ExportResult:
    path: Path
    image_count: int  # each image was compared clean and adversarial
    data: str | None  # None for random images
    threat: str
    max_logit_difference: float
    matching_prediction_count: int  # out of twice `image_count`; a near tie may be decided differently


def export(model: ModelSource, data: Any = None, *, out: str | PathLike[str], **options: Any) -> ExportResult:
    """Write `model` as one ONNX or `torch.export` file, which takes any number of images with pixels in 0..1.

    It also holds the class names, the preprocessing, the threat model and the hashes of the training images.
    The file is written only if its logits agree with the model's, on clean and on adversarial images.

    Args:
        model: A module, a run directory, or anything else that `askvit.load` takes.
        data: The images to compare on, as for `evaluate`. By default the model's own data, or else random images.
        out: A new file whose name ends in .onnx, or in .pt2 for `torch.export`.
        **options: The fields of `ThreatOptions`, such as `weights` and `eps`.

    Returns:
        The file's `path`, with the `max_logit_difference` and the `matching_prediction_count` of the comparison.

    Raises:
        InputError: If `out` exists or has another suffix, the model is untrained or cannot be exported, or the logits
            differ.
    """
    threat_options = ThreatOptions(**options)
    path = Path(out).expanduser()
    if path.suffix.lower() not in EXPORTERS:
        raise InputError(f"{format_option('out')} must end in .onnx, or in .pt2 for torch.export; not {path.name}.")
    require_new_path(path)
    loaded_model = open_trained_model(model, threat_options)
    require_source_network(loaded_model, "exported again")
    cpu_model = copy.deepcopy(loaded_model).cpu().float()
    switch_to_eval_mode(cpu_model)
    if data is None:
        data = cpu_model.metadata.data
    if data is None:
        data = _make_random_images(cpu_model, threat_options)
        data_title = None
    elif isinstance(data, str | PathLike):
        data_title = str(data)
    else:
        data_title = "the given data"

    applied_options: dict[str, Any] = dict.fromkeys((*LOAD_OPTIONS, "device"))  # `cpu_model` has them already
    sample_options = AttackOptions(
        **asdict(threat_options) | applied_options, first=SAMPLE_COUNT, restrict_classes=False
    )
    with open_evaluation_context(cpu_model, data, sample_options, ignore_progress) as context:
        threat = _select_threat_model(cpu_model, threat_options)
        images = _make_comparison_images(context, threat)
        expected_logits = ModuleClassifier(cpu_model, images.device).compute_logits(images)
    record = make_record(cpu_model, context.preprocessing)
    try:
        content, run_exported_model = EXPORTERS[path.suffix.lower()](cpu_model, images[:2], record)
        logits = torch.cat([run_exported_model(images[:1]), run_exported_model(images[1:])])
    except InputError:
        raise
    except Exception as error:  # each exporter and runtime has its own exception types
        raise InputError(
            f"{cpu_model.metadata.name} cannot be exported as {path.suffix}: {get_first_line(error)}"
        ) from error

    max_difference = float((logits - expected_logits).abs().max())
    logit_range = float(expected_logits.max() - expected_logits.min())
    if not max_difference <= LOGIT_TOLERANCE * logit_range:  # NaN fails too
        raise InputError(
            f"The exported model's logits differ from the original's by {max_difference:.3g}, so it was not written. "
            "The model may be stochastic in eval mode, or branch on its input."
        )
    make_directory(path.parent)
    write_atomically(path, content)
    matching_count = int((predict_labels(logits) == predict_labels(expected_logits)).sum())
    return ExportResult(path, len(images) // 2, data_title, str(threat), max_difference, matching_count)


def _select_threat_model(model: Model, options: ThreatOptions) -> Linf | L2:
    """Return the threat model of `options` or of the training if it is Linf or L2, and otherwise the default one."""
    threat = make_threat_model(options.eps, options.norm, model.metadata.threat, threat=options.threat)
    return threat if isinstance(threat, Linf | L2) else Linf(Linf.default_eps)


def _make_comparison_images(context: EvaluationContext, threat: Linf | L2) -> Tensor:
    """Return the N images of the first shard followed by their adversarial examples, (2N, C, H, W)."""
    image_count = min(len(context.data), context.shard_size)
    shard = context.load_shard(torch.arange(image_count), stream_index=0)
    attack = PGD(steps=10) if context.classifier.is_differentiable else Square(queries=100)
    runner = context.make_runner(threat, surrogate=None)
    output = runner.run(attack, shard.images, shard.labels, shard.stream_index, stop_early=False)
    return torch.cat([shard.images, output.adversarial_images])


def _make_random_images(model: Model, options: ThreatOptions) -> tuple[Tensor, Tensor]:
    """Return images (N, C, H, W) that consist of randomly colored blocks, and the model's predictions as labels."""
    if model.metadata.preprocessing is None:
        raise InputError(f"{model.metadata.name} does not state its input shape. Set {format_option('data')}.")
    channel_count, *image_size = model.metadata.preprocessing.shape
    generator = make_generator(options.seed)
    blocks = torch.rand(SAMPLE_COUNT, channel_count, RANDOM_GRID_SIZE, RANDOM_GRID_SIZE, generator=generator)
    images = nn.functional.interpolate(blocks, options.image_size or image_size)
    with wrap_classifier(model, images) as classifier:
        return images, predict_labels(classifier.compute_logits(images))


def _trace_program(model: Model, sample: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model, (sample.clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local file paths
    return program


def _export_pt2(model: Model, sample: Tensor, record: str) -> ExportedFile:
    program = _trace_program(model, sample)
    program.example_inputs = None  # they are the user's images
    buffer = BytesIO()
    torch.export.save(program, buffer, extra_files={PT2_MEMBER: record})
    content = buffer.getvalue()
    loaded_module = torch.export.load(BytesIO(content)).module()
    return content, torch.no_grad()(loaded_module)


def _export_onnx(model: Model, sample: Tensor, record: str) -> ExportedFile:
    require_onnx_packages("ONNX export, unlike .pt2,", "onnxscript", "onnxruntime")
    import onnxruntime

    program = torch.onnx.export(
        _trace_program(model, sample),
        (sample,),
        dynamo=True,
        verbose=False,
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
    )
    assert program is not None
    program.model.metadata_props[ONNX_KEY] = record
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run_session(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    return content, run_session


EXPORTERS = {".onnx": _export_onnx, ".pt2": _export_pt2}
