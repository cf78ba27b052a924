"""The heavy packages that only some commands need, imported when they are used."""

import importlib
import importlib.util
from types import ModuleType

from hvdtrain.errors import UserError

EXTRAS = {  # as in pyproject.toml
    "report": ("matplotlib", "jinja2"),
    "suspects": ("cleanlab",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "transformers": ("transformers",),
    "mlflow": ("mlflow",),
    "wandb": ("wandb",),
}


def require(extra: str, purpose: str) -> None:
    """Refuses `purpose` unless the packages of `extra` are installed. Imports none of them."""
    missing = [package for package in EXTRAS[extra] if not _is_installed(package)]
    if missing:
        raise UserError(f"{purpose} needs an optional package. Run: pip install {' '.join(missing)}")


def load(module: str, purpose: str) -> ModuleType:
    """Imports a module of an extra's package, such as matplotlib.figure."""
    package = module.partition(".")[0]
    extra = next(extra for extra, packages in EXTRAS.items() if package in packages)
    require(extra, purpose)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        fix = f"Run: pip install --upgrade {package}"
        raise UserError(f"{purpose} needs {package}, which cannot be imported: {error}. {fix}") from None


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None  # a mere folder of that name, as wandb leaves, has no origin
