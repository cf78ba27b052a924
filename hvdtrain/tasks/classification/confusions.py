"""How often a classifier took each class for each other."""

from collections import Counter

from hvdtrain.tasks.classification.answers import NO_ANSWER, likeliest
from hvdtrain.tasks.outputs import Outputs


class Confusions:
    def __init__(self) -> None:
        self.pairs = Counter[tuple[int, int]]()  # by label and guess

    def add(self, outputs: Outputs) -> None:
        guesses = likeliest(outputs, 1)[0][:, 0]
        is_wrong = (guesses != NO_ANSWER) & (guesses != outputs.labels)
        self.pairs.update(zip(outputs.labels[is_wrong].tolist(), guesses[is_wrong].tolist(), strict=True))

    def commonest(self) -> list[tuple[int, int]]:
        return sorted(self.pairs, key=lambda pair: (-self.pairs[pair], pair))


def class_name(number: int, classes: list[str]) -> str:
    """A head may have more outputs than there are classes."""
    return classes[number] if number < len(classes) else str(number)
