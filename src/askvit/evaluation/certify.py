"""`askvit.certify`."""

import logging
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from askvit.adaptive.inspection import depends_on_batch
from askvit.certification.statistics import plan_analyses
from askvit.certification.voting import make_probe_images, make_voting_classifier
from askvit.classifiers.counting import PassCounter
from askvit.errors import InputError, format_option
from askvit.evaluation.certify_result import Certification
from askvit.evaluation.certify_shards import SHARD_SIZE, Certifier, ImageOutcomes
from askvit.evaluation.checkpoint import EvaluationCheckpoint, compute_sample_logits
from askvit.evaluation.context import EvaluationContext, open_evaluation_context
from askvit.evaluation.evaluate import lock_output_directory
from askvit.models.loading import ModelSource
from askvit.models.smoothed import SmoothedModel, get_training_advice, resolve_sigma
from askvit.options import CertifyOptions
from askvit.report.certification import CERTIFICATE_FILE, CERTIFICATE_REPORT_FILE, write_certification_report
from askvit.runtime.distributed import DistributedContext, init_distributed
from askvit.storage.serialization import ProgressCallback, ignore_progress, open_record, write_record
from askvit.threat_models.lp import L2
from askvit.threat_models.registry import make_threat_models

logger = logging.getLogger(__name__)

PROGRESS_DESCRIPTION = "Certifying"
STAGE_KEY = "certifying"  # names the checkpoint's files

# A shard's `per_image` values and its `passes`. certificate.json has the same two keys for all the images.
type ShardRecord = dict[str, Any]


def certify(
    model: ModelSource,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    sharded: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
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
        **options: The fields of `CertifyOptions`, such as `sigma`, `eps` and `alpha`. `eps` may be a list.

    Returns:
        Each image's certificate, the certified accuracy, and the smoothed classifier's accuracy under attack.

    Raises:
        InputError: If the model, the data or an option is invalid, if the model's output for an image depends on its
            batch, or if `out` is in use or holds another certification.
    """
    certify_options = CertifyOptions(**options)
    if isinstance(model, SmoothedModel):
        certify_options = replace(certify_options, sigma=certify_options.sigma or model.sigma)
        model = model.base_model
    radii = _parse_radii(certify_options)
    distributed_context = init_distributed() if sharded else DistributedContext()

    with open_evaluation_context(model, data, certify_options, progress) as context:
        certifier = _make_certifier(context, certify_options, radii)
        warnings = _get_warnings(context, certifier)
        checkpoint = None
        if out is not None:
            checkpoint = _make_checkpoint(Path(out).expanduser(), context, certifier)
        with lock_output_directory(checkpoint, distributed_context):
            if checkpoint and checkpoint.result_path.exists():
                with open_record(checkpoint.result_path) as record:
                    result = _make_result(context, certifier, [record], warnings)
            else:
                records = _run_shards(context, certifier, checkpoint, distributed_context, progress)
                result = _make_result(context, certifier, records, warnings)
            if checkpoint and distributed_context.is_main_process:
                _write_result(checkpoint, result)
    return result


def _parse_radii(options: CertifyOptions) -> list[float] | None:
    """Return the values of `options.eps` in ascending order, or None if it is unset.

    Raises:
        InputError: If `options` ask for anything but an untargeted certificate in the L2 norm.
    """
    unsupported_options = {name: getattr(options, name) for name in ("threat", "target", "eot_samples")}
    if options.norm and options.norm.lower() != L2.norm:
        unsupported_options["norm"] = options.norm
    for name, value in unsupported_options.items():
        if value is not None:
            raise InputError(
                f"{format_option(name, value)} does not apply: certify covers every perturbation within an L2 radius."
            )
    if options.eps is None:
        return None
    return [threat.eps for threat in make_threat_models(options.eps, L2.norm)]


def _make_certifier(context: EvaluationContext, options: CertifyOptions, radii: list[float] | None) -> Certifier:
    metadata = context.model.metadata
    sigma = resolve_sigma(metadata, options.sigma)
    samples = [context.sample]
    if context.classifier.returns_labels and not context.classifier.is_stochastic:
        samples += make_probe_images(context.sample, sigma).split(1)
    if any(depends_on_batch(context.classifier, sample) for sample in samples):
        raise InputError(
            f"The output of {metadata.name} for an image depends on the other images in its batch, which voids a "
            "certificate. Likely causes: BatchNorm with track_running_stats=False, or a mean, maximum or softmax over "
            "the batch dimension."
        )
    if options.precision == "bf16":
        logger.info("%s is ignored: votes are counted in full precision.", format_option("precision", "bf16"))
    classifier = make_voting_classifier(context.classifier, context.sample, sigma)
    analyses = plan_analyses(options.samples, options.alpha, options.early_stop)
    return Certifier(classifier, sigma, radii or [sigma, 2 * sigma], analyses, options)


def _get_warnings(context: EvaluationContext, certifier: Certifier) -> list[str]:
    metadata = context.model.metadata
    sigma = certifier.sigma
    warnings = []
    if metadata.sigma is None:
        warnings.append(f"{metadata.name} does not record training with noise. {get_training_advice(sigma)}")
    elif metadata.sigma != sigma:
        warnings.append(f"{metadata.name} was trained with sigma={metadata.sigma:g}. {get_training_advice(sigma)}")
    final_analysis = certifier.analyses[-1]
    max_radius = float(final_analysis.compute_radius(torch.tensor([final_analysis.sample_count]), sigma))
    if certifier.radii[-1] >= max_radius:
        warnings.append(
            f"{format_option('samples', final_analysis.sample_count)} and {format_option('sigma', sigma)} cannot "
            f"certify a radius above {max_radius:.3g} for any model, and {certifier.radii[-1]:g} was requested. Raise "
            f"{format_option('sigma')}, in training too."
        )
    return [*warnings, *metadata.warnings, *context.warnings]


def _make_checkpoint(directory: Path, context: EvaluationContext, certifier: Certifier) -> EvaluationCheckpoint:
    option_names = ("alpha", "samples", "early_stop", "attack_steps", "seed")
    setup = {
        "weights": context.model_hash,
        "data": context.digest,
        "classes": context.classifier.num_classes,
        "sigma": certifier.sigma,
        "eps": certifier.radii,
        **{name: getattr(certifier.options, name) for name in option_names},
    }
    sample_logits = compute_sample_logits(certifier.classifier, context.sample)
    return EvaluationCheckpoint(directory, setup, sample_logits, CERTIFICATE_FILE)


def _run_shards(
    context: EvaluationContext,
    certifier: Certifier,
    checkpoint: EvaluationCheckpoint | None,
    distributed_context: DistributedContext,
    progress: ProgressCallback,
) -> list[ShardRecord]:
    """Return the records of all the shards, in every process. Those in `checkpoint` are not run again."""
    shards = torch.arange(len(context.data)).split(SHARD_SIZE)
    local_shard_indices = distributed_context.get_local_indices(len(shards))
    records = {}
    for finished_count, shard_index in enumerate(local_shard_indices):
        progress(PROGRESS_DESCRIPTION, finished_count / len(local_shard_indices))
        record = checkpoint.read_shard_record(STAGE_KEY, shard_index) if checkpoint else None
        if record is None:
            passes = PassCounter()
            shard_certifier = replace(certifier, classifier=replace(certifier.classifier, pass_counter=passes))
            outcomes = shard_certifier.run_shard(context.load_shard(shards[shard_index], shard_index))
            record = {"per_image": outcomes.to_dict(), "passes": asdict(passes)}
            if checkpoint:
                checkpoint.write_shard_record(STAGE_KEY, shard_index, record)
        records[shard_index] = record
    progress(PROGRESS_DESCRIPTION, 1)
    return distributed_context.all_gather_items(records)


def _make_result(
    context: EvaluationContext, certifier: Certifier, records: list[ShardRecord], warnings: list[str]
) -> Certification:
    data = context.data
    metadata = context.model.metadata
    return Certification(
        base_model=metadata.name,
        data=data.title,
        sigma=certifier.sigma,
        alpha=certifier.options.alpha,
        radii=certifier.radii,
        labels=data.labels,
        names=data.get_names(),
        class_names=list(data.class_names or map(str, range(context.classifier.num_classes))),
        copy_groups=context.copy_groups,
        outcomes=ImageOutcomes.from_dicts([record["per_image"] for record in records]),
        passes=PassCounter(
            forward=sum(record["passes"]["forward"] for record in records),
            backward=sum(record["passes"]["backward"] for record in records),
        ),
        is_attacked=certifier.options.attack_steps > 0,
        warnings=warnings,
        notes=[*metadata.notes, *context.notes],
    )


def _write_result(checkpoint: EvaluationCheckpoint, result: Certification) -> None:
    """Write certificate.json and the report, unless they exist already, and delete the shards."""
    is_finished = checkpoint.result_path.exists()
    if not is_finished:
        write_record(checkpoint.result_path, result.to_dict() | checkpoint.get_identity())
    if not is_finished or not (checkpoint.directory / CERTIFICATE_REPORT_FILE).exists():
        write_certification_report(checkpoint.directory)
    checkpoint.delete_shards()
