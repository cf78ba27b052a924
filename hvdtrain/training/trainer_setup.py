"""Makes a Trainer, with all that a step changes. The run has one, and the memory probe a throwaway one."""

from collections.abc import Callable

import torch
from torch import nn
from torch.amp import GradScaler

from hvdtrain.config import Config
from hvdtrain.optim.ema import Ema
from hvdtrain.runtime.gradients.backward import Backward
from hvdtrain.runtime.gradients.buckets import WireFormat
from hvdtrain.runtime.gradients.buffers import BeforeStep, StepStart
from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.runtime.gradients.gossip import Gossip
from hvdtrain.runtime.gradients.merging import BufferMerge
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.gradients.sync import Allreduce, Sync, summing_sync
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state.modules import ModelState
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.training.compiling import compiled
from hvdtrain.training.plan import Plan
from hvdtrain.training.recomputing import TrainingForward, recomputable_blocks
from hvdtrain.training.step import Trainer

SYNCS: dict[str, type[Sync]] = {"allreduce": Allreduce, "gossip": Gossip}


def make_trainer(
    plan: Plan,
    world: World,
    state: RunState,
    model: nn.Module,
    cut: Cut,
    recomputes: bool,
    wire: torch.device,
    tell: Callable[[str], None],
) -> Trainer:
    """Every rank of `world` must call it. `wire` is the device from which gradients are sent."""
    config = plan.config
    device = next(model.parameters()).device
    task = world.on_each(lambda: plan.new_task(device), "task")
    if not plan.checkpoint:
        world.broadcast_tensors([*model.parameters(), *model.buffers(), *task.loss.trained.values()], "initial")
    optimizer = world.on_each(lambda: plan.new_optimizer(model, task), "optimizer")
    # fp16 on the wire loses small gradients and overflows just as fp16 arithmetic does.
    scaler = GradScaler(device.type, enabled=task.precision == "fp16" or config.fp16_allreduce)
    scaler.scale(torch.zeros((), device=device))  # on every rank, even one whose first micro-batch fails
    ema = Ema(model, plan.schedule) if config.averages_weights else None
    start = StepStart(nn.ModuleList([model, task.loss.module]))
    may_recompute = plan.may_recompute and bool(recomputable_blocks(model))
    micro_batching = MicroBatching(world, tell, cut, recomputes, may_recompute)

    def add_to_state() -> None:
        state.add("model", BeforeStep(ModelState(model), model, start), is_trained=True)
        state.add("loss", BeforeStep(task.loss, task.loss.module, start), is_trained=True)
        state.add("optimizer", optimizer, is_trained=True)
        state.add("scaler", scaler, is_trained=True)
        if ema:
            state.add("ema", ema, is_trained=True)

    world.on_each(add_to_state, "trained")
    sync = _make_sync(config, world, model, optimizer.trained, wire)
    by_block = sync.overlaps_backward or sync.is_exact  # the same graphs, and so the same bits, on one rank too
    usual_forward = compiled(model, by_block) if config.compile else model
    return Trainer(
        seed=config.seed,
        state=state,
        model=model,
        call_model=TrainingForward(model, usual_forward, micro_batching),
        task=task,
        optimizer=optimizer,
        scaler=scaler,
        ema=ema,
        backward=Backward(state, sync, micro_batching, BufferMerge(start, sync, wire), scaler),
    )


def _make_sync(config: Config, world: World, model: nn.Module, trained: list[nn.Parameter], wire: torch.device) -> Sync:
    if config.sync == "gossip" and world.size > 1:
        return Gossip(world, model, trained, wire, config.seed, config.gossip_period)
    return summing_sync(world, model, trained, WireFormat(config.fp16_allreduce, wire), config.deterministic)
