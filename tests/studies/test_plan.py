from dataclasses import replace
from pathlib import Path

import pytest
import torch

import askvit
from askvit.options import TrainOptions
from askvit.studies import STUDIES
from askvit.studies.jobs import TrainingJob
from askvit.studies.request import collect_jobs, make_plans
from askvit.training.recipes import resolve_recipe


def count_parameters(job):
    device = "cpu" if "r50" in job.model_name else "meta"  # timm's hybrid ViT runs its backbone to infer its size
    with torch.device(device):
        network = askvit.create_model(job.model_name, num_classes=job.dataset.stats.num_classes, **job.sized_switches)
    return sum(parameter.numel() for parameter in network.parameters())


def get_distinct_networks(plans):
    """Return one training job for each distinct network."""
    jobs = [job for job in collect_jobs(plans) if isinstance(job, TrainingJob)]
    return {(job.model_name, repr(job.sized_switches)): job for job in jobs}.values()


@pytest.fixture(scope="module", params=["small", "paper"])
def plans(request):
    return make_plans("all", out="out", scale=request.param)


def test_all_plans_every_study_without_writing():
    plans = make_plans("all", out="out")

    assert {plan.study.name for plan in plans} == set(STUDIES)
    assert not Path("out").exists()


def test_every_network_can_be_built(plans):
    for job in get_distinct_networks(plans):
        assert count_parameters(job) > 50_000, job.name


def test_every_smoke_network_has_parameter_gradients():
    for job in get_distinct_networks(make_plans("all", out="out", scale="smoke")):
        network = askvit.create_model(job.model_name, num_classes=10, **job.sized_switches)

        network(torch.rand(2, 3, job.image_size, job.image_size)).square().sum().backward()

        gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
        assert 0 < torch.cat(gradients).norm() < torch.inf, job.name


def test_default_epsilon_depends_on_dataset(plans):
    eps_by_dataset = {(plan.dataset.label, plan.threat.eps) for plan in plans}

    assert eps_by_dataset <= {("cifar10", 8 / 255), ("cifar100", 8 / 255), ("mini-imagenet", 4 / 255)}


def test_variants_and_seeds_have_distinct_runs(plans):
    for plan in plans:
        directories = [
            plan.make_training_job(variant, seed).directory for variant in plan.study.variants for seed in range(3)
        ]
        assert len(set(directories)) == len(directories), plan.study.name


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_baselines_and_figures_refer_to_own_variants(study):
    baselines = {variant.baseline for variant in study.variants if variant.baseline}
    figure_labels = {label for figure in study.figures for label in figure.variant_labels}

    assert baselines | figure_labels <= {variant.label for variant in study.variants}


def test_widened_variant_matches_sk_parameter_count(plans):
    plan = next(plan for plan in plans if plan.study.name == "mixers")

    counts = {
        variant.label: count_parameters(plan.make_training_job(variant, 0)) for variant in plan.study.variants[:4]
    }

    assert counts["None, plain"] < 0.95 * counts["SK, plain"]
    assert counts["Widened, plain"] == pytest.approx(counts["SK, plain"], rel=0.01)


def test_paper_scale_uses_published_settings():
    (plan,) = make_plans("ask-vit-3", out="out", scale="paper")

    job = plan.make_training_job(plan.study.variants[2], 0)

    recipe = resolve_recipe(TrainOptions(**job.options))
    assert (job.model_name, job.image_size) == ("ask_vit_base_plus", 224)
    assert (recipe.epochs, recipe.lr, recipe.objective) == (100, 5e-4, "mixed")


def test_paper_scale_parameter_counts_by_depth():
    (plan,) = make_plans("resnet-se-vit-8", out="out", scale="paper")
    extra_head_parameters = 900 * 385  # for 1,000 classes instead of 100

    counts = [count_parameters(plan.make_training_job(variant, 0)) for variant in plan.study.variants]

    assert [round((count + extra_head_parameters) / 1e6, 1) for count in counts] == [115.4, 55.1, 32.7, 29.0]


def test_published_values_are_selected_by_class_count():
    cifar10_plan, cifar100_plan = make_plans("ask-vit-7", out="out")
    renamed_plan = replace(cifar100_plan, dataset=replace(cifar100_plan.dataset, location="cifar-100-python"))
    variant = cifar10_plan.study.variants[-1]

    assert cifar10_plan.get_published_values(variant) == {"fgsm": 50.9, "pgd": 40.9}
    assert renamed_plan.get_published_values(variant) == {"fgsm": 35.1, "pgd": 22.7}


def get_direct_options(plan, variant_label, column):
    (variant,) = (variant for variant in plan.study.variants if variant.label == variant_label)
    return plan.make_evaluation_jobs(plan.make_training_job(variant, 0))[column, "direct"].options


@pytest.mark.parametrize(("variant_label", "expected"), [("SK, plain", "plain"), ("SK, adversarial", "n-fgsm")])
def test_prior_is_hardened_if_its_victim_is(variant_label, expected):
    (plan,) = make_plans("mixers", out="out")

    prior_job = get_direct_options(plan, variant_label, "prgf")["prior"]

    assert prior_job.options["objective"] == expected
    assert prior_job in plan.iterate_jobs()


@pytest.mark.parametrize(
    ("scale", "expected"), [("small", "rgf:queries=1000:step_size=0.00992"), ("paper", "rgf:queries=10000")]
)
def test_rgf_step_size_grows_as_query_budget_shrinks(scale, expected):
    (plan,) = make_plans("mixers", out="out", scale=scale)

    assert get_direct_options(plan, "SK, plain", "rgf")["attacks"] == expected
