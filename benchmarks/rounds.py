"""Repeats a comparison until its ratios are known, and prints the table."""

import argparse
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

PRECISION = 0.05  # half the width of a ratio's 95% confidence interval
MIN_ROUNDS = 6
MAX_ROUNDS = 40

Metrics = Sequence[float]  # of one contestant in one round; ratios are of the first
Results = dict[str, list[Metrics]]


def add_rounds_option(parser: argparse.ArgumentParser) -> None:
    default = f"until every ratio is known to {PRECISION:.0%}%, and at most {MAX_ROUNDS}"
    parser.add_argument("--rounds", type=int, help=f"[{default}]")


def repeat(names: Sequence[str], play: Callable[[list[str]], Mapping[str, Metrics]], rounds: int | None) -> Results:
    """`play` runs one round. Every other round has the reverse order, so that no contestant always follows another."""
    results: Results = defaultdict(list)
    for number in range(1, (rounds or MAX_ROUNDS) + 1):
        played = play(list(names if number % 2 else reversed(names)))
        for name in names:
            results[name].append(played[name])
            values = ", ".join(f"{value:.4g}" for value in played[name])
            print(f"round {number}: {name}: {values}", file=sys.stderr)
        if not rounds and number >= MIN_ROUNDS and number % 2 == 0 and _are_ratios_known(results):
            break
    return results


def in_turn(contestants: Mapping[str, Callable[[], Metrics]], rounds: int | None) -> Results:
    """For contestants that run one after the other."""
    return repeat(list(contestants), lambda order: {name: contestants[name]() for name in order}, rounds)


def print_table(results: Results, headings: Sequence[str], ratio: str) -> None:
    """`ratio` is "first / this" or "this / first". Taken within each round, it cancels the machine's drift."""
    print(f"| | {' | '.join(headings)} | {ratio} |\n{'|---' * (len(headings) + 2)}|")
    firsts = next(iter(results.values()))
    for name, rows in results.items():
        cells = [_median_and_range(column) for column in zip(*rows, strict=True)]
        mean, margin = ratio_of(firsts, rows) if ratio.startswith("first") else ratio_of(rows, firsts)
        estimate = f"{mean:.2f} ± {margin:.1%}" if len(rows) > 1 else f"{mean:.2f}"
        print(f"| {name} | {' | '.join(cells)} | {'' if rows is firsts else estimate} |")
    print(f"\nRounds: {len(firsts)}. Cells give the median and range; ratios, their 95% confidence interval.")


def ratio_of(above: list[Metrics], below: list[Metrics]) -> tuple[float, float]:
    """The geometric mean over the rounds, and its relative margin by Student's t."""
    logs = [math.log(one[0] / other[0]) for one, other in zip(above, below, strict=True)]
    if len(logs) == 1:
        return math.exp(logs[0]), math.inf
    from scipy import stats

    margin = stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(statistics.fmean(logs)), math.expm1(margin)


def _are_ratios_known(results: Results) -> bool:
    firsts, *others = results.values()
    return all(ratio_of(firsts, rows)[1] <= PRECISION for rows in others)


def _median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
