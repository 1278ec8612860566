"""Runs other libraries' attacks with the same settings as an askvit attack.

Each takes (model, images, labels, threat, attack, num_classes) and returns adversarial images. The first peer listed
for an attack is its reference, the closest to the original. Only the peers that run need to be installed.
"""

import numpy as np
import torch

NORM_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1"}


def run_torchattacks(model, images, labels, threat, attack, num_classes):
    import torchattacks

    eps = threat.eps
    norm = NORM_NAMES[threat.norm]
    name = attack.name
    if name == "fgsm":
        peer_attack = torchattacks.FGSM(model, eps)
    elif name in ("bim", "pgd"):
        attack_class = torchattacks.PGD if norm == "Linf" else torchattacks.PGDL2
        peer_attack = attack_class(
            model, eps, attack.get_default_step_size(eps), attack.steps, random_start=attack.random_start
        )
    elif name in ("di2fgsm", "mdi2fgsm"):
        peer_attack = torchattacks.DIFGSM(
            model, eps, attack.get_default_step_size(eps), attack.steps, decay=attack.momentum
        )
    elif name == "deepfool":
        peer_attack = torchattacks.DeepFool(model, attack.steps, attack.overshoot)
    elif name == "apgd":
        peer_attack = torchattacks.APGD(model, norm, eps, attack.steps)
    elif name == "apgd-t":
        peer_attack = torchattacks.APGDT(model, norm, eps, attack.steps, n_classes=attack.targets + 1)
    elif name == "fab":
        peer_attack = torchattacks.FAB(
            model, norm, eps, attack.steps, multi_targeted=True, n_classes=attack.targets + 1
        )
    else:
        peer_attack = torchattacks.Square(model, norm, eps, attack.queries)
    return peer_attack(images, labels)


def run_foolbox(model, images, labels, threat, attack, num_classes):
    import foolbox

    is_linf = threat.norm == "linf"
    criterion = foolbox.Misclassification(labels)
    peer_model = foolbox.PyTorchModel(model, (0, 1), device=images.device)
    if attack.name == "cw":
        return foolbox.attacks.L2CarliniWagnerAttack(attack.rounds, attack.steps).run(peer_model, images, criterion)
    if attack.name == "deepfool":
        attack_class = foolbox.attacks.LinfDeepFoolAttack if is_linf else foolbox.attacks.L2DeepFoolAttack
        return attack_class(steps=attack.steps, candidates=attack.rivals + 1).run(peer_model, images, criterion)
    attack_class = foolbox.attacks.LinfPGD if is_linf else foolbox.attacks.L2PGD
    peer_attack = attack_class(
        abs_stepsize=attack.get_default_step_size(threat.eps), steps=attack.steps, random_start=attack.random_start
    )
    return peer_attack.run(peer_model, images, criterion, epsilon=threat.eps)


def run_art(model, images, labels, threat, attack, num_classes):
    from art.attacks import evasion as art
    from art.estimators.classification import PyTorchClassifier

    device = "gpu" if images.is_cuda else "cpu"
    loss = torch.nn.CrossEntropyLoss()
    peer_model = PyTorchClassifier(
        model, loss, tuple(images.shape[1:]), num_classes, clip_values=(0, 1), device_type=device
    )
    shared_options = {"batch_size": len(images), "verbose": False}
    threat_options = shared_options | {"norm": np.inf if threat.norm == "linf" else 2, "eps": threat.eps}
    if attack.name == "deepfool":
        peer_attack = art.DeepFool(peer_model, attack.steps, attack.overshoot, attack.rivals + 1, **shared_options)
    elif attack.name == "apgd":
        settings = {"eps_step": 2 * threat.eps, "max_iter": attack.steps, "nb_random_init": 1}
        peer_attack = art.AutoProjectedGradientDescent(
            peer_model, loss_type="cross_entropy", **settings, **threat_options
        )
    elif attack.name == "square":
        peer_attack = art.SquareAttack(peer_model, max_iter=attack.queries, **threat_options)
    else:
        settings = {"eps_step": attack.get_default_step_size(threat.eps), "max_iter": attack.steps}
        peer_attack = art.ProjectedGradientDescent(
            peer_model, num_random_init=int(attack.random_start), **settings, **threat_options
        )
    return torch.from_numpy(peer_attack.generate(images.cpu().numpy(), labels.cpu().numpy())).to(images)


def run_adv_lib(model, images, labels, threat, attack, num_classes):
    from adv_lib import attacks as adv_lib
    from adv_lib.attacks.deepfool import df as deepfool

    if attack.name == "cw":
        return adv_lib.carlini_wagner_l2(
            model, images, labels, binary_search_steps=attack.rounds, max_iterations=attack.steps
        )
    if attack.name == "deepfool":
        return deepfool(model, images, labels, steps=attack.steps, norm=threat.order)
    if attack.name == "apgd":
        return adv_lib.apgd(model, images, labels, threat.eps, threat.order, n_iter=attack.steps, loss_function="ce")
    if attack.name == "apgd-t":
        return adv_lib.apgd_targeted(
            model, images, labels, threat.eps, threat.order, n_iter=attack.steps, num_targets=attack.targets
        )
    if attack.name == "fab":
        return adv_lib.fab(
            model,
            images,
            labels,
            threat.order,
            attack.steps,
            threat.eps,
            restarts=attack.targets,
            targeted_restarts=True,
        )
    settings = {"steps": attack.steps, "absolute_step_size": attack.get_default_step_size(threat.eps)}
    return adv_lib.pgd_linf(model, images, labels, threat.eps, random_init=attack.random_start, **settings)


def run_pyautoattack(model, images, labels, threat, attack, num_classes):
    from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
    from pyautoattack.fab_pt import FABAttack_PT
    from pyautoattack.square import SquareAttack

    shared_options = {
        "norm": NORM_NAMES[threat.norm],
        "eps": threat.eps,
        "n_restarts": 1,
        "seed": 0,
        "device": images.device,
    }
    if attack.name == "apgd":
        peer_attack = APGDAttack(model, n_iter=attack.steps, **shared_options)
    elif attack.name == "apgd-t":
        peer_attack = APGDAttack_targeted(model, n_iter=attack.steps, n_target_classes=attack.targets, **shared_options)
    elif attack.name == "fab":
        peer_attack = FABAttack_PT(
            model, n_iter=attack.steps, targeted=True, n_target_classes=attack.targets, **shared_options
        )
    else:
        peer_attack = SquareAttack(model, n_queries=attack.queries, **shared_options)
    return peer_attack.perturb(images, labels)


RUNNERS = {
    "torchattacks": run_torchattacks,
    "foolbox": run_foolbox,
    "art": run_art,
    "adv-lib": run_adv_lib,
    "pyautoattack": run_pyautoattack,
}
# The C&W of torchattacks has no binary search and that of ART another optimizer, so neither takes the same settings.
PEERS = {
    ("fgsm", "linf"): ("torchattacks", "foolbox", "art"),
    ("bim", "linf"): ("torchattacks", "foolbox", "art", "adv-lib"),
    ("pgd", "linf"): ("torchattacks", "foolbox", "art", "adv-lib"),
    ("pgd", "l2"): ("torchattacks", "foolbox", "art"),
    ("di2fgsm", "linf"): ("torchattacks",),
    ("mdi2fgsm", "linf"): ("torchattacks",),
    ("cw", "l2"): ("foolbox", "adv-lib"),
    ("deepfool", "l2"): ("foolbox", "torchattacks", "art", "adv-lib"),
    ("deepfool", "linf"): ("foolbox", "adv-lib"),
    ("apgd", "linf"): ("pyautoattack", "torchattacks", "art", "adv-lib"),
    ("apgd-t", "linf"): ("pyautoattack", "torchattacks", "adv-lib"),
    ("fab", "linf"): ("pyautoattack", "torchattacks", "adv-lib"),
    ("square", "linf"): ("pyautoattack", "torchattacks", "art"),
    ("square", "l2"): ("pyautoattack", "torchattacks", "art"),
}
