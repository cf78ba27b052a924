"""A user's losses and metrics, for the table in tasks.py."""

import torch
from sklearn.metrics import cohen_kappa_score
from torch.nn.functional import cross_entropy, mse_loss

seen = []


def weighted(num_classes, num_samples):
    def loss(logits, labels, images, numbers, columns):
        assert int(numbers.max()) < num_samples
        seen.append((numbers.tolist(), columns["weight"].tolist(), labels.tolist()))
        return columns["weight"] * cross_entropy(logits, labels, reduction="none")

    return loss


def unmasked(num_classes):
    return lambda outputs, labels, images: mse_loss(outputs, labels, reduction="none").mean(1)


def kappa(outputs, targets):
    return cohen_kappa_score(targets, outputs.argmax(1))


def spread(outputs, targets):
    """It depends on the order of the images, and on every output."""
    weights = torch.arange(len(outputs), dtype=torch.float64)
    return {"ordered": outputs.double().sum(1) @ weights, "known": (~targets.double().isnan()).sum()}


def mean_logit(outputs, targets, power=1):
    return outputs.pow(power).mean()


def worst(outputs, targets):
    return (outputs - targets).abs().nan_to_num().max()
