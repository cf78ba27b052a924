"""Words and names that several sections share."""

from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.models.class_names import imagenet_names
from hvdtrain.tasks.classification.confusions import class_name


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def capitalised(text: str) -> str:
    """But mAP stays mAP."""
    return text if text[1:2].isupper() else text[:1].upper() + text[1:]


def readable(name: str) -> str:
    """An ImageNet synset gets its common name, and keeps its folder's."""
    common = imagenet_names().get(name)
    return f"{common} ({name})" if common else name


def name_of(found: Evaluation, number: int) -> str:
    return readable(class_name(number, found.totals.head.names))


def is_pooled(found: Evaluation) -> bool:
    return "folds" in found.facts and "fold" not in found.facts
