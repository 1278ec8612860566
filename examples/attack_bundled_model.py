"""Attack the hardened CIFAR-10 model that comes with the package, at a small and at a large eps."""

import torch
from sklearn.datasets import load_sample_image
from torch.nn import functional as F

import askvit

model = askvit.load("ask_vit_nano.cifar10")
photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1) / 255
images = F.interpolate(photo[None], (32, 32), mode="area")
labels = model(images).argmax(1)  # the photo shows none of CIFAR-10's classes, so the model labels it

for eps in (0.1 / 255, 64 / 255):
    adversarial_images = askvit.attacks.PGD(steps=10)(model, images, labels, eps=eps)
    prediction = model(adversarial_images).argmax(1)
    print(f"eps={eps:.4f}: {model.metadata.class_names[labels]} -> {model.metadata.class_names[prediction]}")
