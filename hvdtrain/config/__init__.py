"""Every setting, declared once, and read the same way from a file, a flag or Python."""

from hvdtrain.config.loading import load_config
from hvdtrain.config.schema import Config

__all__ = ["Config", "load_config"]
