"""The names of a model's classes, as other libraries and users write them."""

import importlib.metadata
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

LEAST_AGREEMENT = 0.9  # published lists of ImageNet's classes differ in a few words


def in_order(names: Iterable[Any], outputs: int = 0) -> list[str]:
    """From a list, or from a mapping of numbers to names. An output that the mapping skips keeps its number."""
    if isinstance(names, Mapping):
        by_number = {int(number): name for number, name in names.items()}
        count = outputs or max(by_number, default=-1) + 1
        names = [by_number.get(number, number) for number in range(count)]
    # macOS spells an accent as two characters, and a data set's classes have it as one.
    return [unicodedata.normalize("NFC", str(name)) for name in names]


def as_synsets(names: list[str]) -> list[str]:
    """ImageNet's classes in words become the names of its folders. Other classes stay as they are."""
    synsets = imagenet_synsets()
    if len(names) != len(synsets):
        return names
    common = [imagenet_names()[synset].casefold() for synset in synsets]
    agreeing = sum(name.partition(",")[0].casefold() == word for name, word in zip(names, common, strict=True))
    return synsets if agreeing >= LEAST_AGREEMENT * len(synsets) else names


def imagenet_synsets() -> list[str]:
    return _timm_table("imagenet_synsets.txt")


@cache
def imagenet_names() -> dict[str, str]:
    """What each of its synsets is commonly called."""
    pairs = (line.split("\t") for line in _timm_table("imagenet_synset_to_lemma.txt"))
    return {synset: words.partition(",")[0] for synset, words in pairs}


def _timm_table(name: str) -> list[str]:
    """Read without importing timm, which takes seconds."""
    return importlib.metadata.distribution("timm").locate_file(f"timm/data/_info/{name}").read_text().splitlines()
