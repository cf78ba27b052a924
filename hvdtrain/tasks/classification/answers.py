"""What a model made of some images, one by one."""

from dataclasses import dataclass, replace

import numpy as np

from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.splits.identities import among

NO_ANSWER = -1  # the guess where an image is unreadable, or its logits are not finite
NOT_FINITE = "the model's logits for it are not finite"


@dataclass(frozen=True)
class Answers:
    rows: np.ndarray
    labels: np.ndarray  # LEFT_OUT for an unreadable image
    losses: np.ndarray
    label_ranks: np.ndarray  # how many classes come before the label; infinite without an answer
    guesses: np.ndarray  # images x top: the likeliest classes first. Only `predict` asks for more than one
    probabilities: np.ndarray  # theirs
    unreadable: dict[int, str]  # the reason, by row

    def error(self, position: int) -> str:
        """Why an image has no answer, if it has none."""
        if self.guesses[position, 0] != NO_ANSWER:
            return ""
        return self.unreadable.get(int(self.rows[position]), NOT_FINITE)

    def without(self, excluded_rows: np.ndarray) -> "Answers":
        """Those images then count for as little as unreadable ones."""
        is_excluded = among(np.asarray(self.rows), excluded_rows)
        return replace(
            self,
            labels=np.where(is_excluded, LEFT_OUT, self.labels),
            label_ranks=np.where(is_excluded, np.inf, self.label_ranks),
            guesses=np.where(is_excluded[:, None], NO_ANSWER, self.guesses),
        )
