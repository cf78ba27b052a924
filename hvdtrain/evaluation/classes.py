"""Which of a model's outputs each of a data set's classes is, and what had to be assumed to say so."""

from hvdtrain.errors import JobError, did_you_mean

SAY_ORDER = "pass --classes, with a file of the names in the model's order, or the folder that ImageFolder trained on"


def match_classes(data: list[str], model: list[str], is_named: bool) -> tuple[list[int], list[str]]:
    """By name, so that a folder with some of the classes scores as it should. Unnamed classes are numbers."""
    outputs = {name: number for number, name in enumerate(model)}
    if is_named and outputs.keys() >= set(data):
        return [outputs[name] for name in data], []
    names_are_numbers = is_named and any(name.isdecimal() for name in model)
    are_numbers = all(name.isdecimal() and int(name) < len(model) for name in data)
    if are_numbers and not names_are_numbers:
        return [int(name) for name in data], [_about_numbers(data, len(model), is_named)]
    if not is_named and len(data) == len(model):
        in_order = {name: number for number, name in enumerate(sorted(data))}
        assumed = f"The weights name no classes, so the data's are taken in ImageFolder's order: {_first(sorted(data))}"
        return [in_order[name] for name in data], [f"WARNING: {assumed}. If that is wrong, {SAY_ORDER}."]
    if not is_named:
        raise JobError(f"The weights have {len(model)} unnamed classes, and the data has {len(data)}: {SAY_ORDER}.")
    unknown = [name for name in data if name not in outputs]
    raise JobError(
        f"The model does not know {len(unknown)} of the data's classes: {_first(unknown)}."
        f"{did_you_mean(unknown[0], model)} Its own begin: {_first(model)}. To rename them, pass --classes."
    )


def _about_numbers(data: list[str], outputs: int, is_named: bool) -> str:
    taken = f"The data's class numbers ({_first(data)}) are taken for those of the model's {outputs:,} outputs"
    if len(data) < outputs:
        fix = "Name its classes as the model does, or pass --classes"
        return f"WARNING: {taken}, but there are only {len(data)}. That is wrong for a subset numbered anew. {fix}."
    if not is_named and sorted(data) != sorted(data, key=int):
        return f"WARNING: {taken}, but torchvision sorts such folders as text: 0, 1, 10, 11, 2. For that, {SAY_ORDER}."
    return f"{taken}."


def _first(names: list[str]) -> str:
    return ", ".join(names[:5])
