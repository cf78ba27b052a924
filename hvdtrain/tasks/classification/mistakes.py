"""What a model got wrong: how often it took each class for each other, and where it was surest."""

import heapq
from collections import Counter
from typing import NamedTuple

from hvdtrain.tasks.classification.answers import NO_ANSWER, Answers

SUREST = 24


class Mistake(NamedTuple):
    probability: float
    row: int
    label: int
    guess: int


class Mistakes:
    def __init__(self) -> None:
        self.pairs = Counter[tuple[int, int]]()  # by label and guess
        self.surest: list[Mistake] = []

    def add(self, of_all_ranks: list[Answers]) -> None:
        for answers in of_all_ranks:
            guesses = answers.guesses[:, 0]
            is_wrong = (guesses != NO_ANSWER) & (guesses != answers.labels)
            columns = answers.probabilities[:, 0], answers.rows, answers.labels, guesses
            new = list(map(Mistake, *(column[is_wrong].tolist() for column in columns)))
            self.pairs.update((mistake.label, mistake.guess) for mistake in new)
            self.surest = heapq.nlargest(SUREST, self.surest + new)

    def commonest(self) -> list[tuple[int, int]]:
        return sorted(self.pairs, key=lambda pair: (-self.pairs[pair], pair))
