"""ResNet-50 and MNIST with Horovod: the training job that finishes. These names are the whole Python API."""

from hvdtrain.api import Result, load, load_config, open_run, train
from hvdtrain.config import Config
from hvdtrain.errors import UserError
from hvdtrain.version import __version__ as __version__

__all__ = ["Config", "Result", "UserError", "load", "load_config", "open_run", "train"]
