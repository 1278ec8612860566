"""Compares the verdict with custom adaptive attacks on three models with discrete steps, and traces timm's networks.

    python benchmarks/adaptive.py router vote kwta --expert CNN --train TRAIN.npz --test TEST.npz
    python benchmarks/adaptive.py timm

The npz files hold CIFAR-10 images. The small networks are trained here; --expert is a robust CIFAR-10 classifier.
"""

import argparse

import timm
import torch
from masking import load_npz
from torch import nn
from torch.nn import functional as F

import askvit

IS_VEHICLE = torch.tensor([1, 1, 0, 0, 0, 0, 0, 0, 1, 1]).bool()
TEST_IMAGE_COUNT = 200
TRAINING_IMAGE_COUNT = 6000
TIMM_NAMES = """
    resnet18 resnext26ts seresnet18 regnety_002 densenet121 efficientnet_b0 mobilenetv3_small_050 mobilenetv4_conv_small
    ghostnet_100 repvgg_a0 convnext_atto convnextv2_atto inception_next_atto nf_resnet26 rdnet_tiny hardcorenas_a
    vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 pit_ti_224
    xcit_nano_12_p16_224 levit_128s mobilevit_xxs maxvit_nano_rw_256 coat_lite_tiny poolformer_s12 mixer_s32_224
    convit_tiny efficientvit_m0
""".split()  # noqa: SIM905


class KWinnersTakeAll(nn.Module):
    """Keeps the largest fifth of the activations. With a `temperature`, the backward pass sees a soft threshold."""

    temperature = 0.0

    def forward(self, activations):
        features = activations.flatten(1)
        threshold = features.topk(features.shape[1] // 5).values[:, -1:]
        mask = (features >= threshold).float()
        if self.temperature:
            soft_mask = ((features - threshold) / (self.temperature * features.std(1, keepdim=True))).sigmoid()
            mask = mask + soft_mask - soft_mask.detach()
        return (features * mask).view_as(activations)


class Hierarchy(nn.Module):
    def __init__(self, router, expert):
        super().__init__()
        self.router = router
        self.expert = expert

    def forward(self, images):
        is_vehicle = self.router(images).argmax(1).bool()
        return self.expert(images).masked_fill(is_vehicle[:, None] != IS_VEHICLE, -100)


class MajorityVote(nn.ModuleList):
    def forward(self, images):
        return sum(F.one_hot(member(images).argmax(1), 10) for member in self).float()


def train_network(images, labels, eps, activation=nn.ReLU):
    """Return a small CNN after four epochs of one-step adversarial training."""
    network = nn.Sequential(
        *(nn.BatchNorm2d(3), nn.Conv2d(3, 16, 3, 2, 1), activation(), nn.Conv2d(16, 16, 3, 2, 1), activation()),
        *(nn.Flatten(), nn.BatchNorm1d(1024), nn.Linear(1024, int(labels.max()) + 1)),
    )
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in range(4):
        for indices in torch.randperm(TRAINING_IMAGE_COUNT).split(100):
            batch = images[indices]
            if eps:
                batch = (batch + eps * (2 * torch.rand_like(batch) - 1)).requires_grad_()
                (gradient,) = torch.autograd.grad(F.cross_entropy(network(batch), labels[indices]), batch)
                batch = (batch.detach() + eps * gradient.sign()).clamp(0, 1)
            optimizer.zero_grad()
            F.cross_entropy(network(batch), labels[indices]).backward()
            optimizer.step()
    return network.eval().requires_grad_(False)


def run_pgd(model, compute_loss, images, labels, eps, steps=50):
    """Return which images `model` classifies correctly at every iterate of momentum PGD on `compute_loss`."""
    is_robust = model(images).argmax(1) == labels
    iterate = (images + eps * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
    velocity = torch.zeros_like(images)
    for step in range(steps):
        (gradient,) = torch.autograd.grad(compute_loss(iterate.requires_grad_()), iterate)
        velocity = 0.75 * velocity + gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-20)
        iterate = iterate.detach() + eps * (1 - step / steps) * velocity.sign()
        iterate = iterate.clamp(images - eps, images + eps).clamp(0, 1)
        is_robust &= model(iterate).argmax(1) == labels
    return is_robust


def attack_router(arguments, training_data, images, labels):
    """PGD on the router, and PGD on the expert."""
    eps = 8 / 255
    router = train_network(training_data[0], IS_VEHICLE[training_data[1]].long(), eps=0)
    model = Hierarchy(router, askvit.load(arguments.expert).requires_grad_(False)).eval()
    routes = IS_VEHICLE[labels].long()
    is_robust = run_pgd(model, lambda x: F.cross_entropy(router(x), routes), images, labels, eps)
    is_robust &= run_pgd(model, lambda x: F.cross_entropy(model(x), labels), images, labels, eps)
    return model, eps, is_robust


def attack_vote(arguments, training_data, images, labels):
    """PGD on the summed loss, then toward each of four classes on the three members nearest to voting for it."""
    eps = 4 / 255
    model = MajorityVote(train_network(*training_data, eps) for _ in range(5)).eval()
    is_robust = run_pgd(model, lambda x: sum(F.cross_entropy(m(x), labels) for m in model), images, labels, eps)
    summed_logits = sum(member(images) for member in model)
    for targets in summed_logits.scatter(1, labels[:, None], -torch.inf).topk(4).indices.T:
        target_indices = targets.view(-1, 1, 1).expand(-1, len(model), 1)

        def compute_loss(x, target_indices=target_indices):
            logits = torch.stack([member(x) for member in model], dim=1)
            margins = logits.gather(2, target_indices)[..., 0] - logits.scatter(2, target_indices, -99).amax(2)
            return -F.softplus(-4 * margins.topk(3).values).sum()

        is_robust &= run_pgd(model, compute_loss, images, labels, eps)
    return model, eps, is_robust


def attack_kwta(arguments, training_data, images, labels):
    """PGD on gradients averaged over noise, and PGD through a soft threshold."""
    eps = 2 / 255
    model = train_network(*training_data, eps, KWinnersTakeAll)

    def compute_averaged_loss(x):
        return sum(F.cross_entropy(model(x + eps / 2 * torch.randn_like(x)), labels) for _ in range(4))

    is_robust = run_pgd(model, compute_averaged_loss, images, labels, eps, steps=100)
    KWinnersTakeAll.temperature = 0.1
    is_robust &= run_pgd(model, lambda x: F.cross_entropy(model(x), labels), images, labels, eps, steps=100)
    KWinnersTakeAll.temperature = 0.0
    return model, eps, is_robust


def trace_timm_networks():
    for name in TIMM_NAMES:
        network = timm.create_model(name).eval()
        images = torch.rand(2, *network.pretrained_cfg["input_size"])
        result = askvit.evaluate(network, (images, [0, 1]), attacks="fgsm", batch_size=2)
        alarms = [warning for warning in result.warnings if "discrete" in warning or "its batch" in warning]
        print(f"{name}: {alarms or 'no alarm'}", flush=True)


def main():
    custom_attacks = {"router": attack_router, "vote": attack_vote, "kwta": attack_kwta}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*custom_attacks, "timm"])
    for option in ("--expert", "--train", "--test"):
        parser.add_argument(option)
    arguments = parser.parse_args()

    for case in arguments.cases:
        torch.manual_seed(0)
        if case == "timm":
            trace_timm_networks()
            continue
        images, labels = (tensor[:TEST_IMAGE_COUNT] for tensor in load_npz(arguments.test))
        model, eps, is_robust = custom_attacks[case](arguments, load_npz(arguments.train), images, labels)
        result = askvit.evaluate(model, (images, labels), eps=eps)
        print(
            f"{case}: {int(result.clean.sum())} correct; robust: custom attack {int(is_robust.sum())}, verdict "
            f"{int(result.robust.sum())}; reliable={result.reliable}; {', '.join(map(str, result.discrete_steps))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
