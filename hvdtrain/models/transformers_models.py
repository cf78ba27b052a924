"""The image classifiers of transformers, which go by transformers/TYPE. Their options are those of their config."""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvdtrain import extras
from hvdtrain.errors import UserError, did_you_mean
from hvdtrain.models.torch_files import Tensors

PREFIX = "transformers/"
MODEL_TYPES = (
    "beit",
    "convnext",
    "convnextv2",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "regnet",
    "resnet",
    "swin",
    "vit",
)
FIXED_SIZE = ("deit", "vit")
OTHER_HEADS = re.compile(r"pooler|mask_token|classifier|^decoder\.|^lm_head\.")  # of a backbone, or of pretraining
ANY_SIZE = "interpolate_pos_encoding"


def is_transformers(model: str) -> bool:
    return model.startswith(PREFIX) and ":" not in model


def names() -> list[str]:
    return [PREFIX + model_type for model_type in MODEL_TYPES]


def classifier_class(model: str) -> Any:
    found = _library().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[_config_class(model)]
    return found[0] if isinstance(found, tuple) else found


def option_names(model: str) -> list[str]:
    """Those of the architecture alone. The settings that all configs share can name code to download."""
    shared = {field.name for field in fields(_library().PreTrainedConfig)}
    return [field.name for field in fields(_config_class(model)) if field.name not in shared and field.name[0] != "_"]


def create(model: str, /, num_classes: int, **options: Any) -> nn.Module:
    """It takes images of any size, and returns logits. Hooks leave its class and its tensors' names as they are."""
    network = classifier_class(model)(_config(model, options, num_classes))
    if ANY_SIZE in inspect.signature(network.forward).parameters:
        network.register_forward_pre_hook(_allow_any_size, with_kwargs=True)
    network.register_forward_hook(_only_logits)
    return network


@torch.no_grad()
def for_one_size(network: Any, side: int) -> Any:
    """A copy for images of that side. Without our hook, a ViT takes only the size of its position embeddings."""
    resized = copy.deepcopy(network)
    if network.config.model_type in FIXED_SIZE:
        embeddings = resized.base_model.embeddings
        tokens = embeddings(torch.zeros(1, network.config.num_channels, side, side), **{ANY_SIZE: True})
        embeddings.position_embeddings = nn.Parameter(embeddings.interpolate_pos_encoding(tokens, side, side))
        resized.config.image_size = side
    return resized


def as_transformers_loads(weights: Tensors, model: str, options: Mapping[str, Any]) -> Tensors:
    """transformers renames the tensors of its files as it loads them. What does not fit keeps only its shape."""
    with quiet():
        network, account = classifier_class(model).from_pretrained(
            None,
            config=_config(model, options, num_classes=2),
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # it would download them
        )
    loaded = {name: tensor for name, tensor in network.state_dict().items() if name not in account["missing_keys"]}
    loaded |= {name: torch.empty(shape, device="meta") for name, shape, _ in account["mismatched_keys"]}
    unexpected = [name for name in sorted(account["unexpected_keys"]) if not OTHER_HEADS.search(name)]
    return loaded | dict.fromkeys(unexpected, torch.empty(0))


def load_processor(folder: Path) -> Any:
    with quiet():
        return _library().AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


@contextmanager
def quiet() -> Iterator[None]:
    """Without its progress bars and its reports, whose findings we tell ourselves."""
    logging = _library().logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _library() -> Any:
    return extras.load("transformers", "A model of the transformers library")


def _config_class(model: str) -> Any:
    return _library().CONFIG_MAPPING[model.removeprefix(PREFIX)]


def _config(model: str, options: Mapping[str, Any], num_classes: int) -> Any:
    known = option_names(model)
    if unknown := [name for name in options if name not in known]:
        hint = did_you_mean(unknown[0], known)
        raise UserError(f"The model {model} has no option {unknown[0]}.{hint} Its options: {', '.join(known)}.")
    return _config_class(model)(**options, num_labels=num_classes)


def _allow_any_size(network: nn.Module, inputs: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, keywords | {ANY_SIZE: True}


def _only_logits(network: nn.Module, inputs: Any, outputs: Any) -> torch.Tensor:
    return outputs.logits
