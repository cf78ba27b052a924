"""A classifier's prediction and loss for each image."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from hvdtrain.tasks.outputs import Outputs

NO_ANSWER = -1  # the guess where an image is unreadable, or its logits are not finite


class Answers(NamedTuple):
    labels: np.ndarray
    losses: np.ndarray  # plain cross-entropy, by which any two runs compare
    label_ranks: np.ndarray  # how many classes come before the label; infinite without an answer
    guesses: np.ndarray
    confidences: np.ndarray  # the guesses' probabilities
    log_odds: np.ndarray  # of each class, with no columns unless they were asked for

    @classmethod
    def of(cls, outputs: Outputs, with_log_odds: bool = False) -> "Answers":
        """Every image must have been readable."""
        logits = torch.from_numpy(outputs.logits)
        labels = torch.from_numpy(outputs.labels)
        guesses, confidences = likeliest(outputs, 1)
        truth = labels
        if outputs.targets.shape[1]:
            extra_outputs = logits.shape[1] - outputs.targets.shape[1]
            truth = torch.from_numpy(np.pad(outputs.targets, [(0, 0), (0, extra_outputs)])).float()
        return cls(
            labels=outputs.labels,
            losses=cross_entropy(logits, truth, reduction="none").double().numpy(),
            label_ranks=np.where(outputs.has_answer, _label_ranks(logits, labels).numpy(), np.inf),
            guesses=guesses[:, 0],
            confidences=confidences[:, 0],
            log_odds=_log_odds(logits).numpy() if with_log_odds else outputs.logits[:, :0],
        )

    @property
    def has_answer(self) -> np.ndarray:
        return self.guesses != NO_ANSWER


def likeliest(outputs: Outputs, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's `count` likeliest classes, and their probabilities. Unlike in topk, a tie goes to the first."""
    logits = torch.from_numpy(outputs.logits)
    if count == 1:
        guesses = logits.max(1, keepdim=True).indices
    else:
        guesses = logits.sort(dim=1, descending=True, stable=True).indices[:, :count]
    probabilities = logits.softmax(1).gather(1, guesses).double().numpy()
    return np.where(outputs.has_answer[:, None], guesses.numpy(), NO_ANSWER), probabilities


def _label_ranks(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    of_label = logits.gather(1, labels[:, None])
    is_earlier = torch.arange(logits.shape[1]) < labels[:, None]
    return ((logits > of_label) | ((logits == of_label) & is_earlier)).sum(1)


def _log_odds(logits: torch.Tensor) -> torch.Tensor:
    """Log-odds order images as the probabilities do, and still tell apart those that fp32 would round to 1."""
    logits = logits.double()
    largest, guesses = logits.max(1, keepdim=True)
    weights = (logits - largest).exp().scatter_(1, guesses, 0)
    of_others = weights.sum(1, keepdim=True)
    rivals = (1 + of_others - weights).scatter_(1, guesses, of_others)
    return (logits - largest - rivals.log()).float()
