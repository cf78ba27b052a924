"""The settings that say where the data is and how to read it, for the commands that take no config."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.config.loading import flag, parse
from hvdtrain.config.schema import DATA_PATHS, DATA_READING, SETTINGS
from hvdtrain.errors import UserError, missing_path

if TYPE_CHECKING:
    from hvdtrain.data.formats.reading import Request


def add_data_flags(parser: Parser) -> None:
    for name in DATA_PATHS:
        parser.add_argument(flag(name), type=path, metavar="PATH", help=SETTINGS[name].metadata["help"])
    for name in DATA_READING:
        setting = SETTINGS[name]
        if setting.type is bool:
            parser.add_argument(flag(name), action="store_true", help=setting.metadata["help"])
        else:
            metavar = name.rpartition("_")[2].upper()
            parser.add_argument(flag(name), metavar=metavar, default=setting.default, help=setting.metadata["help"])


def request_from(options: argparse.Namespace, data: Path | None) -> "Request":
    from hvdtrain.data.formats.reading import Request

    named = [each for each in (data, options.data_dir, options.train_dir) if each]
    if len(named) > 1 or not (named or options.val_dir):
        raise UserError("Name the data once: as an argument, with --data-dir, or with --train-dir and --val-dir.")
    values = {name: getattr(options, name) for name in DATA_PATHS}
    for name in DATA_READING:
        _, values[name] = parse(name, getattr(options, name), flag(name))
    values["data_dir"] = data or options.data_dir
    for name in DATA_PATHS:
        if values[name] and not values[name].exists():
            raise missing_path("The data", values[name])
    return Request(**values)
