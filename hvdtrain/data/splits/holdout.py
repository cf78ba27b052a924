"""Which images of a training split are set aside for validation. Each function gives a mask of the rows."""

import numpy as np

from hvdtrain.data.splits.identities import among, mixed


def by_identity(labels: np.ndarray, identities: np.ndarray, amount: float, seed: int) -> np.ndarray:
    """`amount` is a fraction or a count. Duplicates go together, and every class keeps an image to train on."""
    draws = draws_of(identities, seed)
    may_go = ~among(draws, _of_each_class(np.maximum, labels, draws))
    if amount >= 1:
        return _by_count(labels, draws, may_go, int(amount))
    return _by_fraction(labels, draws, may_go, amount)


def by_position(labels: np.ndarray, amount: float, seed: int) -> np.ndarray:
    """For images whose content is not known. Stored runs depend on this draw, so it must never change."""
    shuffled = np.random.RandomState([seed, 0, 1]).permutation(len(labels))
    by_class, depth = _depth_in_class(labels, shuffled)
    count = int(amount) if amount >= 1 else max(1, round(amount * len(labels)))
    num_available = int(np.isfinite(depth).sum())
    order = by_class[np.lexsort((shuffled, depth))]
    held = np.zeros(len(labels), bool)
    held[order[: min(count, num_available)]] = True
    return held


def _by_fraction(labels: np.ndarray, draws: np.ndarray, may_go: np.ndarray, fraction: float) -> np.ndarray:
    """An image's own draw decides, whatever the others are. A class that is owed half an image gives at least one."""
    is_owed = np.bincount(labels)[labels] * fraction >= 0.5
    lowest = _of_each_class(np.minimum, labels[is_owed & may_go], draws[is_owed & may_go])
    held = may_go & ((draws < np.uint64(fraction * 2**64)) | among(draws, lowest))
    return held if held.any() else _by_count(labels, draws, may_go, 1)


def _by_count(labels: np.ndarray, draws: np.ndarray, may_go: np.ndarray, count: int) -> np.ndarray:
    """The lowest draws of each class, in proportion to its size, until there are enough."""
    by_draw = np.argsort(draws)
    firsts = np.flatnonzero(np.append(True, np.diff(draws[by_draw]) != 0))  # where each run of duplicates begins
    rows = by_draw[firsts]
    multiplicities = np.diff(firsts, append=len(draws))
    by_class, depth = _depth_in_class(np.minimum.reduceat(labels[by_draw], firsts), np.arange(len(rows)))
    depth[~may_go[rows[by_class]]] = np.inf
    near = np.isfinite(depth) & (depth <= np.sort(depth)[:count][-1])  # avoids sorting them all by two keys
    order = by_class[near][np.lexsort((by_class[near], depth[near]))]
    taken_before = np.cumsum(multiplicities[order]) - multiplicities[order]
    return among(draws, draws[rows[order[taken_before < count]]])


def _depth_in_class(labels: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by class and then in `order`, and how far through its class each is. A class's last is at infinity."""
    counts = np.bincount(labels)
    sizes = np.repeat(counts, counts)
    position = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    narrow = labels.astype(np.min_scalar_type(len(counts)))  # NumPy sorts 16 bits in linear time
    by_class = order[np.argsort(narrow[order], kind="stable")]
    depth = np.where(position < sizes - 1, (position + 0.5) / sizes, np.inf)
    return by_class, depth


def _of_each_class(extreme: np.ufunc, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    found = np.zeros(labels.max(initial=0) + 1, draws.dtype)
    found[labels] = draws
    extreme.at(found, labels, draws)
    return found[np.flatnonzero(np.bincount(labels))]


def draws_of(identities: np.ndarray, seed: int) -> np.ndarray:
    """Another number for each identity under each seed."""
    return mixed(identities + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64))
