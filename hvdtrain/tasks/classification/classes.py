"""Which of a model's outputs each of a data set's classes is, and what had to be assumed to say so."""

from collections import Counter

from hvdtrain.errors import JobError, did_you_mean

SAY_ORDER = "pass --classes, with a file of the names in the model's order, or the folder that ImageFolder trained on"


def match_classes(data: list[str], model: list[str], is_named: bool) -> tuple[list[int], list[str]]:
    """By name, so that a folder with some of the classes scores as it should. Unnamed classes are numbers."""
    outputs = {name: number for number, name in enumerate(model)}
    if is_named and outputs.keys() >= set(data):
        _check_names_are_single(data, model)
        return [outputs[name] for name in data], []
    are_numbers = all(name.isdecimal() for name in data)
    if are_numbers and not is_named:
        _check_order_is_plain(data, len(model))
    names_are_numbers = is_named and any(name.isdecimal() for name in model)
    if are_numbers and max(map(int, data)) < len(model) and not names_are_numbers:
        _check_numbers_are_the_model_s(data, len(model))
        taken = f"The data's class numbers ({_first(data)}) are taken for those of the model's {len(model):,} outputs."
        return [int(name) for name in data], [taken]
    if not is_named and len(data) == len(model):
        in_order = {name: number for number, name in enumerate(sorted(data))}
        assumed = f"The weights name no classes, so the data's are taken in ImageFolder's order: {_first(sorted(data))}"
        return [in_order[name] for name in data], [f"WARNING: {assumed}. If that is wrong, {SAY_ORDER}."]
    if not is_named:
        raise JobError(f"The weights have {len(model)} unnamed classes, and the data has {len(data)}: {SAY_ORDER}.")
    unknown = [name for name in data if name not in outputs]
    raise JobError(
        f"The model does not know {len(unknown)} of the data's classes: {_first(unknown)}."
        f"{did_you_mean(unknown[0], model)} Its own classes begin: {_first(model)}. To rename them, pass --classes."
    )


def _check_names_are_single(data: list[str], model: list[str]) -> None:
    counts = Counter(model)
    if repeated := [name for name in data if counts[name] > 1]:
        raise JobError(
            f"The model has several classes called {_first(repeated)}, so it is unclear which one the data means. "
            "Give each its own name, and pass --classes with a file of the names in the model's order."
        )


def _check_order_is_plain(data: list[str], outputs: int) -> None:
    """Numbers of one length sort alike as text and as numbers."""
    widest = len(str(outputs - 1))
    lengths = {len(name) for name in data}
    if len(lengths) > 1 or (len(data) < outputs and min(lengths) < widest):
        raise JobError(
            "The weights name no classes, and the data's are numbers. Some trainers order those as numbers, and "
            f"ImageFolder as text: 0, 1, 10, 11, 2. To say which, {SAY_ORDER}."
        )


def _check_numbers_are_the_model_s(data: list[str], outputs: int) -> None:
    """A subset that keeps its own numbers has gaps. One without any may have been numbered anew."""
    numbers = sorted(map(int, data))
    if len(data) < outputs and numbers[0] <= 1 and numbers[-1] - numbers[0] < len(data):
        raise JobError(
            f"The data's {len(data)} classes are numbered {numbers[0]} to {numbers[-1]}, and the model has "
            f"{outputs:,}, so they may be a subset that was numbered anew. Name them as the model does; or pass "
            "--classes, with a file that gives the data's name for each of the model's outputs."
        )


def _first(names: list[str]) -> str:
    return ", ".join(names[:5])
