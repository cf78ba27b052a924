"""argparse, with our kind of error and our hints."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hvdtrain.errors import UserError, did_you_mean

ARRAYS_HELP = "write the logits and the embedding of each image to this file"
CLASSES_HELP = "the model's class names in order: a file with one name on each line, or the training folder"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str | None = None) -> None:
        super().__init__(f"hvdtrain {command}", description=description, epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            hint = did_you_mean(unknown[0], self._option_string_actions) or f" See `{self.prog} --help`."
            raise UserError(f"Unexpected argument {unknown[0]}.{hint}")
        return options


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)
