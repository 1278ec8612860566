"""Draws a finished study's figures. As in the papers, every model is shown on the same transfer example."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from askvit.data.examples import ExampleSet, read_examples
from askvit.explanation.explain import explain
from askvit.report.figure import write_figure
from askvit.storage.serialization import RESULT_FILE, open_record
from askvit.studies.declaration import ATTACK_TITLES, FigureSpec
from askvit.studies.jobs import TrainingJob
from askvit.studies.plan import Plan


def write_study_figure(plan: Plan, figure: FigureSpec, device: str | None) -> dict[str, str]:
    """Write `figure` into the plan's directory, and return its entry for the study's record."""
    variants_by_label = {variant.label: variant for variant in plan.study.variants}
    jobs_by_label = {label: plan.make_training_job(variants_by_label[label], seed=0) for label in figure.variant_labels}
    examples = read_examples(plan.make_generation_job(figure.attack).directory)
    example_index = _select_example(plan, figure.attack, examples, jobs_by_label.values())
    clean_set = examples.clean[[example_index]]
    clean_image = clean_set.read(examples.preprocessing)[0]
    adversarial_image = examples.get_adversarial_images(0, clean_set).read(examples.preprocessing)[0]

    explanations = []
    for label, job in jobs_by_label.items():
        for block in figure.blocks:
            (explanation,) = explain(
                job.directory,
                clean_image,
                adversarial=adversarial_image,
                views=figure.views,
                block=block,
                device=device,
            )
            explanations.append(replace(explanation, model=_format_row_title(label, figure, block)))
    file_name = f"{plan.study.name}-{figure.title.lower().replace(' ', '-')}.png"
    write_figure(plan.directory / file_name, explanations)

    class_index = int(clean_set.labels[0])
    class_name = clean_set.class_names[class_index] if clean_set.class_names else class_index
    attack_title = ATTACK_TITLES[figure.attack]
    caption = f"{figure.title}. The class is {class_name}. The example was made on the source by {attack_title}."
    return {"file": file_name, "caption": caption}


def _select_example(plan: Plan, column: str, examples: ExampleSet, training_jobs: Iterable[TrainingJob]) -> int:
    """Return the index of the example whose clean image the most models classify correctly.

    Ties go to an example that is adversarial for the source model, and then to the lowest index.
    """
    scores = torch.tensor(examples.attacks[0]["adversarial"])
    for training_job in training_jobs:
        transfer_job = plan.make_evaluation_jobs(training_job)[column, "transfer"]
        with open_record(transfer_job.directory / RESULT_FILE) as result:
            per_image = result["per_image"]
            is_correct = torch.tensor(per_image["predicted"]) == torch.tensor(per_image["label"])
            scores[per_image["row"]] += 2 * is_correct
    return int(scores.argmax())


def _format_row_title(label: str, figure: FigureSpec, block: int) -> str:
    if len(figure.blocks) == 1:
        return label
    if block == -1:
        return f"{label}, last block"
    return f"{label}, block {block}"
