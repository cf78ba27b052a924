"""run.backward(): the gradient of the global batch, through the same Backward as our own trainer's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from hvdtrain.errors import UserError
from hvdtrain.own_loop.batches import arguments_for, count_samples
from hvdtrain.own_loop.components import REGISTER, Components
from hvdtrain.own_loop.cuts import Cuts
from hvdtrain.runtime.accumulator import LOSS
from hvdtrain.runtime.gradients.backward import Backward
from hvdtrain.runtime.gradients.buckets import WireFormat
from hvdtrain.runtime.gradients.buffers import StepStart
from hvdtrain.runtime.gradients.merging import BufferMerge
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.gradients.sync import summing_sync
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.run_state import RunState
from hvdtrain.runtime.supervision.votes import Votes

Models = nn.Module | Sequence[nn.Module]


class Target:
    """The modules that one call of run.backward() trains."""

    def __init__(self, backward: Backward, others: list[nn.Parameter]) -> None:
        self.backward = backward
        self.parameters = backward.sync.all_parameters()
        self.others = others  # the loop's other parameters, which get no gradient from it
        self.awaits_update = False

    def trainable(self) -> list[nn.Parameter]:
        """The parameters that need a gradient. Any that have been unfrozen join the sum over the ranks."""
        trainable = [each for each in self.parameters if each.requires_grad]
        sync = self.backward.sync
        if len(sync.trained) < len(self.parameters) and not set(trainable) <= set(sync.trained):
            sync.set_trained(list(dict.fromkeys([*sync.trained, *trainable])))
        return trainable


class Gradients:
    def __init__(self, job: Job, state: RunState, components: Components, start: StepStart, cuts: Cuts) -> None:
        self._job = job
        self._state = state
        self._components = components
        self._start = start
        self._cuts = cuts
        self._targets: dict[tuple[object, ...], Target] = {}

    def compute(
        self,
        models: Models,
        loss_of: Callable[..., torch.Tensor],
        inputs: Sequence[Any],
        scaler: GradScaler | None,
        seed: list[int],
        vote: Callable[[], Votes],
    ) -> Backward:
        """The buffers do not count until the caller accepts what this returns."""
        micro_batching = self._cuts.of(count_samples(inputs))
        modules = [models] if isinstance(models, nn.Module) else list(models)
        key = (*modules, scaler)
        if key not in self._targets:
            self._targets[key] = self._new_target(modules, scaler, micro_batching)
        target = self._targets[key]
        self._refuse_accumulation(target)
        trainable = target.trainable()
        backward = target.backward
        backward.micro_batching = micro_batching
        backward.drop_gradients()
        device = self._job.topology.device
        for attempt in backward.tries(vote):
            with attempt:
                for micro_batch in backward.micro_batches():
                    rows = micro_batching.cut.rows_of_micro_batch(micro_batch.number)
                    seed_generators([*seed, micro_batch.number], device)
                    # No variable holds the loss, since it would keep the activations of a try that has failed.
                    backward.add(
                        _per_sample_loss(loss_of(*arguments_for(inputs, rows, device)), rows.stop - rows.start),
                        only=trainable if target.others else None,
                    )
        target.awaits_update = bool(self._components.optimizers)
        return backward

    def note_update(self) -> None:
        for target in self._targets.values():
            target.awaits_update = False

    def _watch(self, scaler: GradScaler) -> None:
        """The scaler may skip an update that the loop has asked for, and then no optimizer's hook runs."""
        step = scaler.step

        def noted_step(*arguments: Any, **keywords: Any) -> Any:
            self.note_update()
            return step(*arguments, **keywords)

        scaler.step = noted_step  # type: ignore[method-assign]

    def _refuse_accumulation(self, target: Target) -> None:
        is_unused = target.awaits_update and any(each.grad is not None for each in target.parameters)
        if is_unused and target.backward.total_loss.isfinite():
            raise UserError(
                "run.backward() replaces the gradients, and those of its last call have not been used. Add the losses "
                "up in one call, and in place of accumulating, give it the whole batch and set micro_batch_size. "
                "To skip an update, call optimizer.zero_grad()."
            )

    def _new_target(self, modules: list[nn.Module], scaler: GradScaler | None, micro_batching: MicroBatching) -> Target:
        world = self._job.world
        topology = self._job.topology
        if not modules or not all(isinstance(each, nn.Module) for each in modules):
            raise UserError(
                "run.backward() takes the model that is to learn, or a list of them, and then the loss function."
            )
        model = nn.ModuleList(modules)
        own = set(model.parameters())
        registered = list(self._components.modules.parameters())
        if not own <= set(registered):
            raise UserError(f"The model in run.backward() is not registered. {REGISTER}")
        if scaler and not self._components.has(scaler):
            raise UserError(f"The scaler in run.backward() is not registered. {REGISTER}")
        trained = [each for each in model.parameters() if each.requires_grad]
        if not trained:
            raise UserError("The model in run.backward() has no parameter that requires a gradient.")
        wire = WireFormat(half=False, device=topology.wire)
        name = f"model-{len(self._targets)}"
        sync = summing_sync(world, model, trained, wire, self._job.options.deterministic, name)
        if scaler:
            self._watch(scaler)
        scaler = scaler or GradScaler(topology.device.type, enabled=False)
        scaler.scale(torch.zeros((), device=topology.device))  # on every rank, even one that is idle
        buffers = BufferMerge(self._start, sync, topology.wire)
        backward = Backward(self._state, sync, micro_batching, buffers, scaler, loss_wire=topology.wire)
        return Target(backward, [each for each in registered if each not in own])


def _per_sample_loss(loss: Any, samples: int) -> dict[str, torch.Tensor]:
    if not isinstance(loss, torch.Tensor) or loss.shape not in ((), (samples,)):
        found = f"a {type(loss).__name__}"
        if isinstance(loss, torch.Tensor):
            found = f"a tensor of shape {tuple(loss.shape)}"
        raise UserError(f"The loss function gave {found}. Return the mean loss of its samples, or a loss for each.")
    return {LOSS: loss.expand(samples)}
