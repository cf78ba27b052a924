"""How a model, a loss, an optimizer or a transform comes to be: from a shipped name, a factory's name, or an object."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from hvdtrain.config.options import NUMBER
from hvdtrain.errors import UserError, did_you_mean, is_out_of_memory

GIVEN_IN_PYTHON = "custom"  # the name that a run stores for an object
CONTRACTS = {
    "model": "A model's factory gets num_classes, and returns a torch.nn.Module that gives a logit for each class.",
    "loss": (
        "A loss's factory gets num_classes, and returns a callable of (outputs, labels, images) that gives one loss "
        "for each sample, or a dict of such terms."
    ),
    "optimizer": "An optimizer's factory gets the parameter groups and lr, and returns a torch.optim.Optimizer.",
    "transform": "A transform's factory gets nothing, and returns a callable from a PIL image to one of the same size.",
    "metric": "A metric is a function of (outputs, targets), for all images, that gives a number or a dict of numbers.",
    "hook": (
        "A hook has after_step(run) or after_validation(run). To keep state, it has state_dict() and "
        "load_state_dict(state)."
    ),
}
# The arguments that the factory of a loss or a transform may take.
GIVEN_TO_FACTORIES = ("num_classes", "class_counts", "num_samples", "label_smoothing", "config")
PYTHON_AND_OUR_FOLDERS = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep)
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
Factory = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Component:
    kind: str  # its key in CONTRACTS
    name: str
    factory: Factory
    options: Mapping[str, Any]
    is_made: bool = False  # the factory only hands out an object that the user gave

    @property
    def is_own(self) -> bool:
        return self.name == GIVEN_IN_PYTHON or ":" in self.name

    def default_of(self, name: str) -> Any:
        """That of the factory's argument, or None."""
        argument = _signature(self.factory).parameters.get(name)
        return argument.default if argument and argument.default is not argument.empty else None

    def takes(self, name: str) -> bool:
        return name in _parameters(self.factory)[0]

    def is_open_to(self, name: str) -> bool:
        """Whether the factory gets what the run offers under that name."""
        bound = getattr(self.factory, "keywords", {})  # a partial's
        return self.takes(name) and name not in bound and name not in self.options

    def gets_setting(self, name: str) -> bool:
        """As an argument; or else in the whole config, where it may look for it."""
        return self.is_open_to(name if self.takes(name) else "config")

    def refuse_text_options(self) -> None:
        """Python takes any text for true, also "false". And a number in quotes is no number."""
        for name, value in self.options.items():
            argument = _signature(self.factory).parameters.get(name)
            kinds = f"{argument.annotation} {type(argument.default)}" if argument else ""
            if not isinstance(value, str) or re.search(r"\bstr\b|Literal", kinds):
                continue
            is_switch = value.lower() in ("true", "false") or isinstance(self.default_of(name), bool)
            if is_switch or (re.fullmatch(NUMBER, value) and re.search(r"\b(int|float)\b", kinds)):
                wanted = "true or false" if is_switch else "the number"
                raise UserError(f"{self.title} would get its option {name} as text. Write {wanted}, without quotes.")

    def make(self, *arguments: Any, offered: Mapping[str, Any] | None = None, **keywords: Any) -> Any:
        """The factory gets the arguments, the keywords, the options, and what its signature names of `offered`."""
        offered = offered or {}
        named, takes_any = _parameters(self.factory)
        reserved = [*keywords, *named[: len(arguments)]]
        known = [name for name in named if name not in reserved]
        for option in self.options:
            if option in reserved:
                raise self.mistake(f"gets {option} from the run, so --{self.kind}-options cannot set it.")
            if option not in known and not takes_any:
                listed = ", ".join(known) or "none"
                raise self.mistake(f"has no option {option}.{did_you_mean(option, known)} Its options: {listed}.")
        asked_for = {name: value for name, value in offered.items() if name in known and self.is_open_to(name)}
        with self.blamed("could not be made"):
            return self.factory(*arguments, **keywords, **{**asked_for, **self.options})

    def mistake(self, what: str) -> UserError:
        """`what` is a sentence without its subject."""
        return UserError(f"{self.title} {what} {CONTRACTS[self.kind]}")

    def warning(self, what: str) -> str:
        return f"WARNING: {self.title} {what}"

    @property
    def title(self) -> str:
        return f"The {self.kind} {'given in Python' if self.name == GIVEN_IN_PYTHON else self.name}"

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turns an exception in the component's code into one message."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise self.mistake(f"{what}: {describe(error)}.") from error


def resolve(
    kind: str, name: str, options: Mapping[str, Any], shipped: Mapping[str, Factory | str], given: Any = None
) -> Component:
    """`given` is what a caller of the Python API gave in place of the name: the component itself, or its factory."""
    if given is not None:
        return _of_object(kind, given, options)
    if ":" in name:
        return Component(kind, name, import_factory(kind, name), options)
    if name in shipped:
        found = shipped[name]  # a library's is named, so that only its use imports it
        return Component(kind, name, import_factory(kind, found) if isinstance(found, str) else found, options)
    if name == GIVEN_IN_PYTHON:
        raise UserError(f"This {kind} was given in Python. Give it again, or name it: --{kind} package.module:factory.")
    choices = f"{', '.join(shipped)}, or " if shipped else ""
    raise UserError(
        f"There is no {kind} {name}.{did_you_mean(name, shipped)} Choose {choices}your own as package.module:factory."
    )


def import_factory(kind: str, name: str) -> Factory:
    module_name, _, attribute = name.partition(":")
    search_current_folder()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        fix = "Run from the folder that holds it, or set PYTHONPATH."
        raise UserError(f"--{kind} {name}: {error}. {fix} {CONTRACTS[kind]}") from None
    except Exception as error:
        raise UserError(f"--{kind} {name}: importing it raised {describe(error)}. {CONTRACTS[kind]}") from error
    if not callable(found := getattr(module, attribute, None)):
        hint = did_you_mean(attribute, dir(module))
        raise UserError(f"--{kind} {name}: {module_name} has no function {attribute}.{hint} {CONTRACTS[kind]}")
    return found


def search_current_folder() -> None:
    """For the user's modules, as `python -m` would."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def describe(error: BaseException) -> str:
    """Its type, its words, and the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if is_users_file(frame.filename)]
    where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}{where}"


def is_users_file(path: str) -> bool:
    return not path.startswith((*PYTHON_AND_OUR_FOLDERS, "<frozen")) and LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))


def _of_object(kind: str, given: Any, options: Mapping[str, Any]) -> Component:
    if _is_factory(kind, given, options):
        return Component(kind, GIVEN_IN_PYTHON, given, options)
    component = Component(kind, GIVEN_IN_PYTHON, lambda *_, **__: given, {}, is_made=True)
    if options:
        raise component.mistake(f"is already made, so {kind}_options cannot reach it. Pass its factory instead.")
    return component


def _is_factory(kind: str, given: Any, options: Mapping[str, Any]) -> bool:
    """A function may be a loss or a transform itself. Then its first argument is none that a factory would get."""
    if not (inspect.isclass(given) or inspect.isroutine(given) or isinstance(given, partial)):
        return kind == "metric" or (kind == "model" and callable(given) and not hasattr(given, "state_dict"))
    if inspect.isclass(getattr(given, "func", given)) or kind in ("model", "optimizer", "metric"):
        return True
    first = next(iter(_signature(given).parameters.values()), None)
    return first is None or first.name in (*GIVEN_TO_FACTORIES, *options) or first.default is not first.empty


def named_arguments(function: Factory) -> list[str]:
    return _parameters(function)[0]


def _parameters(factory: Factory) -> tuple[list[str], bool]:
    """The names that it takes, and whether it takes any other too."""
    parameters = _signature(factory).parameters.values()
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return named, any(each.kind is each.VAR_KEYWORD for each in parameters)


def _signature(function: Factory) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # compiled
        return inspect.signature(lambda *arguments, **keywords: None)
