"""Every setting, declared once for all the ways of giving it."""

from hvdtrain.config.loading import load_config
from hvdtrain.config.schema import Config

__all__ = ["Config", "load_config"]
