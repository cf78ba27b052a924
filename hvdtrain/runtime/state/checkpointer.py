"""Saves a run: all ranks check its health, and rank 0 writes a snapshot in the background."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hvdtrain.errors import EXIT_FAILED, FailureReason, JobError, UserError
from hvdtrain.models.card import write_weights
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.folder.run_folder import Attempt
from hvdtrain.runtime.gradients.sync import Agreement
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.resources import return_freed_memory
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import Checkpoint, LearnerState
from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.training import best
from hvdtrain.training.learner import Learner
from hvdtrain.training.state import RunState


class SaveFailed(UserError):
    exit_code = EXIT_FAILED
    reason = FailureReason.SAVE_FAILED


class Checkpointer:
    def __init__(
        self, job: Job, attempt: Attempt, learner: Learner, data_facts: dict[str, Any], first_step: int
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._learner = learner
        self._data_facts = data_facts
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writer.submit(int).result()  # start its thread now, while there is surely memory for a stack
        self._first_step = first_step
        self._pending: Future[None] | None = None
        self.agreement = Agreement()  # of the weights that were saved last

    def check_health(self, step: int) -> Agreement:
        """Raises on every rank unless the weights are fit to replace the last checkpoint."""
        tensors = list(self._learner.must_be_finite(self._learner.model.state_dict()))
        finite = torch.stack(torch._foreach_norm(tensors)).isfinite().all()
        if self._job.world.sum(torch.tensor([int(not finite)]), "non-finite"):
            raise diverged(step)
        return self._learner.sync.agreement()

    def save(self, state: RunState) -> None:
        learner = self._learner
        world = self._job.world
        with self._job.heartbeat.doing(Phase.SAVING):
            self.agreement = self.check_health(state.step)
            content = self._content(state, own := learner.state_dict())
            content["ranks"] = learner.sync.states_of_ranks(own)
            content["model"] = learner.sync.agreed(own["model"])
            content["ema"] = own["ema"] and learner.sync.agreed(own["ema"])
            if "published" in content:
                content["published"] = learner.published(state.step)
            if not world.is_root:
                return
            self.wait()  # so that there is only ever one snapshot
            return_freed_memory()  # the writer's thread cannot reuse what the passes have freed
            snapshot = None
            if state.has_spare_memory or learner.device.type == "cuda":
                snapshot, _ = surviving_out_of_memory(lambda: _snapshot(content))
            self._pending = self._writer.submit(self._write, snapshot or content)
            if snapshot is None:  # no room for a copy, so training waits
                wait([self._pending])

    def save_alone(self, state: RunState, learned: LearnerState) -> None:
        """From any rank and thread, with no collective."""
        content = on_host(self._content(state, learned))
        content["survivor"] = self._job.world.rank
        self._writer.submit(self._write, content).result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            with self._job.heartbeat.doing(Phase.SAVING):
                pending.result()

    def _content(self, state: RunState, own: LearnerState) -> Checkpoint:
        learner = self._learner
        card = replace(learner.card_at(state.step), trained_images="", held_out_images="")  # they have their own file
        content = Checkpoint(
            **own,
            ranks=[],
            step=state.step,
            world_size=self._job.world.size,
            state=asdict(state),
            config=learner.config.as_dict(),
            card=card.as_stored(),
            data=self._data_facts,
        )
        if learner.needs_eval_mode(state.step):
            content["published"] = {}  # a rank that saves alone cannot call the optimizer
        elif learner.ema and not learner.publishes_ema(state.step):
            content["published"] = own["model"]
        return content

    def _write(self, content: Checkpoint) -> None:
        run = self._attempt.run
        step = content["step"]
        try:
            checkpoints.write(checkpoints.path_for(run, step), content)
            if step > self._first_step:
                Note.ADVANCED.leave(step)
            weights = checkpoints.published_weights(content)
            best_step = content["state"]["best_step"]
            # The export takes a copy of the weights, in the room that the rest leaves.
            content.update({"model": {}, "ema": None, "published": {}, "optimizer": {}, "ranks": []})
            weights_step = step if weights else None
            if weights:
                write_weights(run.weights, weights, self._learner.card_at(step), step)
            del weights
            best.publish(run, best_step, weights_step)
            return_freed_memory()  # or the holes that snapshots leave would add up
            checkpoints.prune(run, self._learner.config.keep_checkpoints, best_step)
        except OSError as error:
            raise SaveFailed(
                f"Cannot save step {step} in {run.path}: {error.strerror or error}. Earlier checkpoints are unharmed. "
                "Make room, and run the same command again."
            ) from None


def diverged(step: int) -> JobError:
    return JobError(
        f"The loss or the weights are not finite at step {step}, so training has diverged; no checkpoint was replaced. "
        "Lower --lr, or use --clip-grad-norm or --warmup-epochs, in a new --run-dir.",
        FailureReason.DIVERGED,
    )


def on_host(state: Any) -> Any:
    """By plain copies: a change of layout would load a kernel, which waits for NCCL's, which waits for a dead rank."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), state)


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        # The ranks' states are copies already.
        return {key: item if key == "ranks" else _snapshot(item) for key, item in value.items()}
    return copy.deepcopy(value)
