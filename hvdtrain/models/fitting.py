"""Puts weights into a model, whatever the trainer that saved them wrapped around their names."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from hvdtrain.errors import UserError
from hvdtrain.models import blur, timm_models, transformers_models
from hvdtrain.models.card import Card
from hvdtrain.models.heads import has_head, head_name, head_names, plain_head_name
from hvdtrain.models.model_names import is_users
from hvdtrain.models.torch_files import Tensors, is_ema
from hvdtrain.models.weights import Pretrained
from hvdtrain.runtime.state.modules import EXTRA_STATE, fit_buffers, load_state
from hvdtrain.runtime.text import shell_word

POSITIONS = "encoder.pos_embedding"  # of torchvision's ViTs
NOT_LEARNT = ("num_batches_tracked", blur.BUFFER, EXTRA_STATE)  # so a file may lack them
UNNEEDED = re.compile(r"(?i)aux|n_averaged$")  # heads that serve only in training, and AveragedModel's counter
OF_THE_LOSS = re.compile(r"(?i)loss|criterion")


def load_into(model: nn.Module, source: Pretrained, card: Card) -> tuple[bool, list[str]]:
    """Whether the head was kept, which it is only for the same classes; and what the user should know."""
    if not has_head(model):
        return _load_without_head_layer(model, source, card)
    weights, notes = _renamed(source.weights, model)
    if is_users(card.model):
        fit_buffers(model, weights)
    model_state = model.state_dict()
    head = head_name(model)
    heads = head_names(model)
    head_keys = [name for name in model_state if name.rpartition(".")[0] in heads and not name.endswith(NOT_LEARNT)]
    not_learnt = [name for name in model_state if name.endswith(NOT_LEARNT)]
    saved_backbone = _without(weights, head_keys + not_learnt)
    model_backbone = _without(model_state, head_keys + not_learnt)
    backbone_differs = bool(describe_differences(saved_backbone, model_backbone))
    if backbone_differs and transformers_models.is_transformers(card.model):
        backbone = transformers_models.as_transformers_loads(saved_backbone, card.model, card.model_options)
        weights = _without(backbone, head_keys) | _only(weights, head_keys)
    if backbone_differs and timm_models.is_timm(card.model):
        outputs = count_outputs(model, source) or source.outputs or 0
        plain = _without(weights, [name for name in weights if name.endswith(blur.BUFFER)])
        adapted = timm_models.as_timm_loads(plain, outputs, card.model, card.built_for, card.model_options)
        if adapted:
            weights = adapted
            notes.append(f"timm adapted the weights to its model for images of {card.image_size} pixels.")
    has_same_classes = source.classes in (None, card.classes)
    if has_same_classes and len(card.classes) == 2 and (widened := _as_two_logits(weights, model_state, head_keys)):
        weights |= widened
        notes.append("The head has a single logit, whose sigmoid is taken for the probability of the second class.")
    head_fits = not describe_differences(_only(weights, head_keys), _only(model_state, head_keys))
    keeps_head = has_same_classes and head_fits
    if not keeps_head:
        weights = _without(weights, _foreign_head(weights, model_state, head))
        weights |= _only(model_state, head_keys)
    if _has_other_positions(weights, model_state):
        weights = _resize_positions(weights, model)
        notes.append(f"The position embeddings were resized to fit images of {card.image_size} pixels.")
    _load_whole(model, _only(model_state, not_learnt) | weights, source, card)
    return keeps_head, notes


def _as_two_logits(weights: Tensors, model_state: Tensors, head_keys: list[str]) -> Tensors:
    """The softmax of 0 and a logit is that logit's sigmoid. Empty for any other head."""
    return {
        name: torch.cat([torch.zeros_like(saved), saved])
        for name, saved in _only(weights, head_keys).items()
        if saved.shape[:1] == (1,) and model_state[name].shape == (2, *saved.shape[1:])
    }


def _load_without_head_layer(model: nn.Module, source: Pretrained, card: Card) -> tuple[bool, list[str]]:
    fit_buffers(model, source.weights)
    if source.classes in (None, card.classes):
        _load_whole(model, source.weights, source, card)
        return True, []
    head = plain_head_name(model, len(card.classes))
    if head is None:
        raise UserError(
            f"{source.origin} is for other classes, and {card.model} has no head that could be replaced. "
            "Make its head a Linear layer, or a matrix with a row for each class; or load the weights in its factory."
        )
    _load_whole(model, source.weights | {head: model.state_dict()[head]}, source, card)
    return False, [f"Took the parameter {head} for the head."]


def _load_whole(model: nn.Module, weights: Tensors, source: Pretrained, card: Card) -> None:
    if differences := describe_differences(weights, model.state_dict()):
        other = source.model not in (None, card.model)
        fix = (
            f"Pass --model {shell_word(source.model)}"
            if other
            else "Another network, or another library's, needs its --model"
        )
        raise UserError(f"{source.origin} does not fit {card.model}: {differences}. {fix}.")
    load_state(model, weights)


def count_outputs(model: nn.Module, source: Pretrained) -> int | None:
    """How many logits the weights give. `model` may have any number."""
    head = _renamed(source.weights, model)[0].get(f"{head_name(model)}.weight")
    return None if head is None else len(head)


def describe_differences(weights: Tensors, model_state: Tensors) -> str:
    """Empty where `weights` fit a model whose state is `model_state`."""
    kinds = {
        "are missing": [name for name in model_state if name not in weights],
        "are not the model's": [name for name in weights if name not in model_state],
        "have another shape": [
            f"{name}, {list(weights[name].shape)} for {list(model_state[name].shape)}"
            for name in model_state
            if name in weights and not name.endswith(EXTRA_STATE) and weights[name].shape != model_state[name].shape
        ],
    }
    return "; ".join(f"{len(names)} tensors {kind}, such as {names[0]}" for kind, names in kinds.items() if names)


def _only(weights: Tensors, names: list[str]) -> Tensors:
    return {name: weights[name] for name in names if name in weights}


def _without(weights: Tensors, names: list[str]) -> Tensors:
    left_out = set(names)
    return {name: tensor for name, tensor in weights.items() if name not in left_out}


def _renamed(saved: Tensors, model: nn.Module) -> tuple[Tensors, list[str]]:
    model_state = model.state_dict()
    head = head_name(model)
    notes = []
    names = {_plain(name): name for name in model_state}
    saved = {_plain(name): tensor for name, tensor in saved.items()}
    prefix = _prefix(saved, set(names))
    inside = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    outside = {name: each for name, each in saved.items() if not name.startswith(prefix) and not UNNEEDED.match(name)}
    weights = {}
    for name, tensor in inside.items():
        if name in names or not UNNEEDED.match(name):
            weights[names.get(name, name)] = tensor
    if f"{head}.weight" not in weights:
        # It may be in the head's place, as Sequential(Dropout, Linear); or beside the backbone, as in mmpretrain.
        replacement = _foreign_head(weights, model_state, head)
        found = replacement or [name for name in outside if not OF_THE_LOSS.search(name)]
        holder = weights if replacement else outside
        layers = {name.rpartition(".")[0] for name in found}
        if len(layers) == 1 and all(name.endswith((".weight", ".bias")) for name in found):
            weights |= {f"{head}.{name.rpartition('.')[2]}": holder.pop(name) for name in found}
            notes.append(f"Took {layers.pop()} for the head, {head}.")
    if outside:
        notes.append(
            f"Took the tensors named {prefix}*, and left {len(outside)} others, such as {next(iter(outside))}."
        )
    return weights, notes


def _plain(name: str) -> str:
    """Without torch.compile's mark, and as torchvision now spells what its DenseNet files call norm.1."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", name.replace("_orig_mod.", ""))


def _prefix(saved: Tensors, model_names: set[str]) -> str:
    """What a wrapper, such as DDP or a LightningModule, put before the model's names."""
    matches = Counter({"": 0})
    for name in saved:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in model_names)
    best = max(matches, key=lambda prefix: (matches[prefix], not is_ema(prefix)))
    return best if 2 * matches[best] >= len(model_names) else ""  # a few names match by chance


def _foreign_head(weights: Tensors, model_state: Tensors, head: str) -> list[str]:
    """The tensors of layers that were put in the head's place."""
    prefix = re.sub(r"\.(\d+|head)$", "", head) + "."  # fc, classifier.6 or heads.head
    return [name for name in weights if name.startswith(prefix) and name not in model_state]


def _has_other_positions(weights: Tensors, model_state: Tensors) -> bool:
    if POSITIONS not in weights or POSITIONS not in model_state:
        return False
    saved = weights[POSITIONS].shape
    wanted = model_state[POSITIONS].shape
    return saved != wanted and saved[2:] == wanted[2:]


def _resize_positions(weights: Tensors, model: Any) -> Tensors:
    from torchvision.models.vision_transformer import interpolate_embeddings

    return dict(interpolate_embeddings(model.image_size, model.patch_size, weights))
