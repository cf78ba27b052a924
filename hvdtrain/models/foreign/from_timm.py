"""timm's config.json, and the arguments that its training script saves."""

from dataclasses import replace
from typing import Any

from hvdtrain.config.options import to_options
from hvdtrain.models import class_names, timm_models
from hvdtrain.models.weights import BACKBONE, Pretrained

CHOSEN_BY_THE_RUN = ("num_classes", "img_size", "drop_rate", "drop_path_rate")
OPTION_OF_FLAG = {"gp": "global_pool", "in_chans": "in_chans", "bn_eps": "bn_eps"}  # the flags that change the logits
DEFAULT_CROP_FRACTION = 0.875
DEFAULT_INTERPOLATION = "bicubic"


def is_its_config(config: dict[str, Any]) -> bool:
    return "architecture" in config


def are_its_arguments(arguments: dict[str, Any]) -> bool:
    return "crop_pct" in arguments and isinstance(arguments["arch"], str)


def with_config(source: Pretrained, config: dict[str, Any]) -> Pretrained:
    """Older files have all keys at the top."""
    told = config.get("pretrained_cfg", {})
    outputs = config.get("num_classes")
    names = config.get("label_names") or config.get("labels") or told.get("label_names") or told.get("labels")
    if not names and outputs == 1000:
        names = class_names.imagenet_synsets()
    if not names and (outputs or 0) > 10_000:
        names = timm_models.imagenet_classes(config["num_classes"])
    classes = class_names.in_order(names, outputs or 0) if names else None
    source = replace(source, classes=classes, outputs=outputs, obstacle=BACKBONE if outputs == 0 else "")
    return _described(source, config["architecture"], config.get("model_args") or {}, told or config)


def with_arguments(source: Pretrained, arguments: dict[str, Any]) -> Pretrained:
    """The script saves None for a flag that was not given, and then takes the architecture's own value."""
    name = arguments["arch"].removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")
    given = {flag: value for flag, value in arguments.items() if value not in (None, "")}
    options = {option: given[flag] for flag, option in OPTION_OF_FLAG.items() if flag in given}
    # Scripts that grew out of timm's have crop_pct too, but no flag for the mean, and defaults of their own.
    told = (timm_models.default_preprocessing(name) if "mean" in arguments else {}) | given
    if isinstance(side := given.get("input_size"), int):
        told["input_size"] = [3, side, side]
    if "input_size" in given:  # it wins over img_size
        told.pop("img_size", None)
    return _described(source, name, options | dict(given.get("model_kwargs", {})), told)


def _described(source: Pretrained, name: str, options: dict[str, Any], told: dict[str, Any]) -> Pretrained:
    """`told` has the preprocessing, under the keys of timm's pretrained_cfg."""
    options = dict(to_options({key: value for key, value in options.items() if key not in CHOSEN_BY_THE_RUN}))
    input_size = told.get("input_size") or [3, 0, 0]
    channels = options.pop("in_chans", input_size[0])
    if channels != 3:
        options["in_chans"] = channels
    architecture = name if ":" in name else name.partition(".")[0]
    source = replace(source, model=timm_models.model_for(architecture, options), options=options)
    if told.get("mean") and told.get("std"):
        source = replace(source, mean=list(map(float, told["mean"])), std=list(map(float, told["std"])))
    if crop := told.get("img_size") or input_size[-1]:
        resize = int(crop / (told.get("crop_pct") or DEFAULT_CROP_FRACTION))
        source = replace(source, sides=(crop, max(crop, resize)), squash=told.get("crop_mode") == "squash")
    interpolation = "bilinear" if told.get("interpolation") == "bilinear" else DEFAULT_INTERPOLATION
    return replace(source, interpolation=interpolation)
