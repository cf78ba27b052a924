"""Sets a built model's dropout and drop path."""

from torch import nn

from hvdtrain.errors import UserError

# By the end of the layer's name: torchvision's, and those of timm and transformers.
DROP_PATH_RATES = {"StochasticDepth": "p", "DropPath": "drop_prob"}


def set_dropout(model: nn.Module, head: nn.Module, rate: float) -> None:
    """The highest rate in the model becomes `rate`, and the others keep their proportion to it."""
    layers = [module for module in model.modules() if isinstance(module, nn.modules.dropout._DropoutNd)]
    highest = max((layer.p for layer in layers), default=0)
    for layer in layers:
        layer.p = rate * layer.p / highest if highest else rate
    if rate and not layers:  # a hook and not a layer, so that the weights keep torchvision's names
        head.register_forward_pre_hook(lambda module, inputs: nn.functional.dropout(inputs[0], rate, module.training))


def set_drop_path(model: nn.Module, name: str, rate: float) -> None:
    """As for dropout. Layers that are all at zero rise evenly with depth."""
    layers = []
    for layer in model.modules():
        for ending, attribute in DROP_PATH_RATES.items():
            if type(layer).__name__.endswith(ending) and hasattr(layer, attribute):
                layers.append((layer, attribute))
    if rate and not layers:
        raise no_drop_path(name)
    proportions = [getattr(layer, attribute) for layer, attribute in layers]
    if not any(proportions):
        proportions = list(range(1, len(layers) + 1))
    for (layer, attribute), proportion in zip(layers, proportions, strict=True):
        setattr(layer, attribute, rate * proportion / max(proportions))


def no_drop_path(name: str) -> UserError:
    return UserError(
        f"{name} has no drop path layers. Use --drop-path 0, or a model that has them: most of timm's, such as "
        "timm/resnet50, or torchvision's ConvNeXt, EfficientNet, Swin or MaxViT."
    )
