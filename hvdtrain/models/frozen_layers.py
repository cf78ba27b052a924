"""Which layers of a model train, and which stay frozen."""

from torch import nn

from hvdtrain.models.heads import head_parameters, plain_head_name

BatchNorm = nn.modules.batchnorm._BatchNorm


def set_training(model: nn.Module) -> None:
    """What the factory froze stays in eval mode: a module without trainable parameters, or a layer it picked out.

    Any other module is trained, since libraries hand out whole pretrained models in eval mode.
    """
    frozen = [child for parent in model.modules() for child in parent.children() if _is_frozen(child, parent)]
    model.train()
    for module in frozen:
        module.eval()


def _is_frozen(module: nn.Module, parent: nn.Module) -> bool:
    is_picked_out = parent.training and not list(module.children())
    return not module.training and (is_picked_out or has_only_frozen_parameters(module))


def has_only_frozen_parameters(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def freeze_backbone(model: nn.Module, num_classes: int) -> None:
    """The head may be a plain parameter after the last layer, as in a cosine classifier."""
    head = head_parameters(model)
    plain_head = plain_head_name(model, num_classes)
    if plain_head and all(len(parameter) != num_classes for parameter in head):
        head = [model.get_parameter(plain_head)]
    model.requires_grad_(False)
    for parameter in head:
        parameter.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def trains_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) and module.training for module in model.modules())
