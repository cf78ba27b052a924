"""Finds out whether a micro-batch may be split into several forward calls without changing the result."""

import pickle
import random
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from hvdtrain.models.frozen_layers import trains_batch_norm
from hvdtrain.runtime.accumulator import LOSS
from hvdtrain.runtime.seeding import seed_on_host
from hvdtrain.runtime.state.modules import has_extra_state
from hvdtrain.tasks.task import Task
from hvdtrain.training.plan import Plan

SAMPLES = 3
SUBSET = slice(1, 3)
WEIGHT_NOISE = 0.02  # of the weights, since a layer that starts at zero would hide those before it


class Traits(NamedTuple):
    trains_batch_norm: bool
    is_separable: bool


def find_traits(plan: Plan) -> Traits:
    """On throwaway copies and on the CPU. Whatever cannot be shown to be separable counts as not."""
    device = torch.device("cpu")
    model = plan.new_model(device)
    task = plan.new_task(device)
    modules = nn.ModuleList([model, task.loss.module])
    if trains_batch_norm(modules):
        return Traits(trains_batch_norm=True, is_separable=False)
    may_be_unfrozen = plan.supplied.hooks and any(isinstance(module, BatchNorm) for module in model.modules())
    is_separable = False
    if not may_be_unfrozen and not any(map(has_extra_state, modules.modules())):
        with suppress(Exception):  # if training fails too, it says why
            is_separable = _subset_agrees_with_whole(plan, task, model, modules)
    return Traits(trains_batch_norm=False, is_separable=is_separable)


def _subset_agrees_with_whole(plan: Plan, task: Task, model: nn.Module, modules: nn.Module) -> bool:
    seed_on_host(0)
    for parameter in modules.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=WEIGHT_NOISE)
    batch = task.blank_batch(SAMPLES, plan.new_reader().image_format(plan.config.image_height))
    for number, image in enumerate(batch.images, 1):
        image.copy_(torch.rand(image.shape) * number * (1 if image.is_floating_point() else 255 // len(batch)))
    prepared = task.prepare(batch, 0, [0])
    task.precision = "fp32"

    def losses_of(rows: slice) -> torch.Tensor:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # no backward follows
            return task.forward(model, prepared, rows)[LOSS].detach()

    generators = _generator_states()
    buffers = [buffer.clone() for buffer in modules.buffers()]
    whole = losses_of(slice(0, SAMPLES))
    has_kept_buffers = all(torch.equal(*pair) for pair in zip(buffers, modules.buffers(), strict=True))
    if not has_kept_buffers or _generator_states() != generators:
        return False
    return torch.allclose(whole[SUBSET], losses_of(SUBSET), rtol=1e-5, atol=1e-6)


def _generator_states() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
