"""The exact answers for a linear model under L1 and L0."""

import torch


@torch.no_grad()
def compute_worst_margins(model, norm, eps):
    """Return the lowest margin (N,) that each image of `model`, a `helpers.Linear`, has within `eps` and [0, 1]."""
    pixels = model.images.flatten(1).double()[:, None]
    weight = model.weight.double()
    gradients = weight[None] - weight[model.labels][:, None]  # (N, classes, D)
    max_changes = torch.where(gradients > 0, 1 - pixels, pixels)
    if norm == "l0":
        pixel_gains = (gradients.abs() * max_changes).unflatten(2, (model.images.shape[1], -1)).sum(2)
        gains = pixel_gains.topk(int(eps)).values.sum(2)
    else:
        magnitudes, order = gradients.abs().sort(descending=True)
        spent_eps = max_changes.gather(2, order).cumsum(2).clamp_max(eps)
        changes = spent_eps.diff(prepend=torch.zeros_like(spent_eps[..., :1]))
        gains = (magnitudes * changes).sum(2)
    logits = model(model.images).double()
    margins = logits.gather(1, model.labels[:, None]) - logits - gains
    return margins.scatter(1, model.labels[:, None], torch.inf).amin(1)
