"""What `hvdtrain.open_run` gives. Its public methods are the interface; every rank must make the same calls."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hvdtrain.config import Config
from hvdtrain.errors import JobError, Status, UserError
from hvdtrain.own_loop import evaluating
from hvdtrain.own_loop.components import REGISTER, Components
from hvdtrain.own_loop.course import OWN_CODE, Course, Purpose
from hvdtrain.own_loop.cuts import Cuts
from hvdtrain.own_loop.gradients import Gradients, Models
from hvdtrain.own_loop.loader import Loader
from hvdtrain.own_loop.loading import Collate, Source, length_of
from hvdtrain.permissions import EVERYONE
from hvdtrain.runs import provenance, slurm_jobs
from hvdtrain.runs.foreign_files import refuse_foreign_files
from hvdtrain.runtime import devices
from hvdtrain.runtime.cluster_checks import check_cluster
from hvdtrain.runtime.folder.attempt_record import AttemptRecord
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.buffers import StepStart, infinite_by_design
from hvdtrain.runtime.gradients.sync import Sync
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.state.run_state import Description, RunState
from hvdtrain.runtime.state.survivor import Survivor
from hvdtrain.runtime.supervision.votes import StopReason, Voter, Votes

SUMMARY_KEYS = ("status", "stop_reason", "message", "step", "world_size")
KEPT_SOURCES = 4  # data sets whose loader processes wait for the next evaluation


class _Log(MetricsLog):
    """A script may log on rank 0 alone. Then no other rank can count the lines, and a resume goes by their steps."""

    _has_logged = False

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._has_logged = True
        super().log(step, values)

    def state_dict(self) -> dict[str, int]:
        return super().state_dict() if self._has_logged or self._world.is_root else {"lines": sys.maxsize}


class Run:
    def __init__(self, job: Job, config: Config) -> None:
        assert config.run_dir
        self.path: Path = config.run_dir
        self.device = job.topology.device
        self.rank = job.world.rank
        self._job = job
        self._config = config
        self._folder = RunFolder(self.path)
        self._started: Course | None = None
        self._sources: dict[tuple[object, ...], Source] = {}
        check_cluster(job)
        job.world.on_root(lambda: refuse_foreign_files(self._folder, config), "run-folder.checked")
        self._record = AttemptRecord(job, self._folder, SUMMARY_KEYS)
        self._record.progress["is_own_loop"] = True
        if job.world.is_root:
            slurm_jobs.record_this_job(self._folder, has_begun=True)
        devices.configure(job.options, config.precision, job.world, job.topology)
        torch.set_num_threads(config.asked_threads or (1 if config.deterministic else job.topology.cores))
        seed_generators([config.seed], self.device)
        self._before_restore = job.watchdog.unlimited(OWN_CODE)
        self._before_restore.__enter__()

    @property
    def step(self) -> int:
        """How many steps are finished, over all attempts."""
        return self._course.step

    def restore(self, **objects: Any) -> None:
        """Registers all that has state, and loads it from the latest checkpoint if there is one."""
        if self._started:
            raise UserError("Call run.restore() once, with all objects.")
        self._before_restore.__exit__(None, None, None)
        job = self._job
        world = job.world
        components = Components(objects)
        checkpoint = self._load_checkpoint()
        world.on_each(lambda: components.check(self.device, checkpoint), "components")
        models = components.modules
        if checkpoint:
            components.fit_buffers(checkpoint)
        else:
            world.broadcast_tensors([*models.parameters(), *models.buffers()], "initial")
        state = RunState(checkpoint, world.rank, world.size)
        start = StepStart(models)
        world.on_each(lambda: components.add_to(state, start, self.device), "restored")
        state.add("own_loop", Description(lambda: {"names": sorted(objects), "seed": self._config.seed}))
        trains_batch_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in models.modules())
        cuts = state.add("cuts", Cuts(job, self._config, state, trains_batch_norm))
        self._log = state.add("metrics_log", _Log(world, self._record.attempt))
        self._state = state
        self._components = components
        self._gradients = Gradients(job, state, components, start, cuts)
        sync = Sync(world, models, [])
        sync.infinite_by_design.update(*map(infinite_by_design, models))  # by the names in each one's own state
        self._checkpointer = Checkpointer(self._folder, state, sync, self._after_write)
        voter = Voter(world, job.signals, job.options, self._folder.stop_file)
        self._started = Course(job, self._config, state, cuts, self._checkpointer, voter, self._record.progress)
        self._begin(Survivor(state, sync, self._checkpointer))

    def steps(self, count: int) -> Iterator[int]:
        """The numbers of the steps that are left, from 0 for a new run."""
        return self._course.steps(count)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left. In each, loop over a `loader` once."""
        return self._course.epochs(count)

    def loader(self, dataset: Any, batch_size: int, shuffle: bool = True, collate_fn: Collate | None = None) -> Loader:
        """Each of its batches is a step. `batch_size` is the global one, and a smaller last batch is dropped."""
        source = Source(self._job, dataset, collate_fn)
        return Loader(lambda: self._course, self._config.seed, source, batch_size, shuffle)

    def backward(
        self, model: Models, loss_of: Callable[..., torch.Tensor], *inputs: Any, scaler: GradScaler | None = None
    ) -> torch.Tensor:
        """Sets the gradients of `model` to those of the global batch's mean loss, and returns that loss.

        `loss_of` is called with the rows of the inputs that make each of this rank's micro-batches.
        """
        course = self._course
        if not course.is_in_step:
            raise UserError("Call run.backward() inside a loop over run.steps(), or over a run.loader().")
        if course.calls:
            course.boundaries.note_late_wait()
        course.calls += 1
        step = self._state.step
        seed = [self._config.seed, step, Purpose.BACKWARD, course.calls]
        backward = self._gradients.compute(model, loss_of, inputs, scaler, seed, course.voter.cast)
        course.boundaries.before_change()
        with self._state.changing():
            backward.accept()
        course.note_votes(backward.votes)
        course.samples = backward.micro_batching.cut.samples
        course.seed(step, Purpose.AFTER_CALL, course.calls)
        return (backward.total_loss / course.samples).to(self.device, torch.float32)

    def evaluate(
        self,
        function: Callable[..., torch.Tensor],
        *inputs: Any,
        batch_size: int = 32,
        collate_fn: Collate | None = None,
    ) -> torch.Tensor:
        """What `function` gives for every sample, in their order, on the CPU of every rank. It runs without gradients.

        The inputs are one data set, or tensors with a row for each sample.
        """
        course = self._course
        if course.is_in_step and course.calls:
            course.boundaries.note_late_wait()
        data: Any = inputs
        if len(inputs) == 1 and not isinstance(inputs[0], torch.Tensor | dict | tuple):
            data = self._source_of(inputs[0], collate_fn)
        vote = course.voter.cast if course.may_stop() else Votes
        seed = [self._config.seed, 0, Purpose.EVALUATION]
        outputs = evaluating.evaluate(self._job, function, data, batch_size, seed, vote)
        course.seed(self._state.step, Purpose.AFTER_EVALUATION, course.calls if course.is_in_step else 0)
        return outputs

    def log(self, **metrics: Any) -> None:
        """Numbers for metrics.jsonl and TensorBoard. In a step, they are logged under the count that it will reach."""
        course = self._course
        try:
            numbers = {
                name: float(value.detach() if torch.is_tensor(value) else value) for name, value in metrics.items()
            }
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"run.log() takes single numbers, and one of {', '.join(metrics)} is not.") from None
        if course.repeats_top_of_epoch:
            return
        course.position.metrics = course.position.metrics | numbers
        self._log.log(self._state.step + course.is_in_step, numbers)

    @property
    def _course(self) -> Course:
        if not self._started:
            raise UserError("First call run.restore(model=model, optimizer=optimizer), with all that has state.")
        self._started.settle()
        return self._started

    def _source_of(self, dataset: Any, collate: Collate | None) -> Source:
        key = (id(dataset), collate, length_of(dataset))  # a Source holds its data set, so the id stays its own
        is_known = key in self._sources
        self._sources[key] = self._sources.pop(key) if is_known else Source(self._job, dataset, collate)
        if len(self._sources) > KEPT_SOURCES:
            self._sources.pop(next(iter(self._sources))).end_workers()
        return self._sources[key]

    def _load_checkpoint(self) -> Checkpoint | None:
        folder = self._folder
        checkpoint = checkpoints.load_on_ranks(self._job.world, folder, lambda: checkpoints.read_latest(folder))
        if not checkpoint:
            return None
        if "own_loop" not in checkpoint:
            raise JobError(f"{self.path} holds a run of `hvdtrain train`. Choose another folder.")
        if (seed := checkpoint["own_loop"]["seed"]) != self._config.seed:
            raise JobError(f"{self.path} began with seed={seed}. Give the same seed, or use a new folder.")
        return checkpoint

    def _begin(self, survivor: Survivor) -> None:
        job = self._job
        step = self._state.step
        if job.world.is_root:
            job.console.say(job.topology.table())
            checkpoints.set_damaged_aside(self._folder, step, job.console.say)
            started = provenance.of_this_process(has_our_flags=False) | {"world_size": job.world.size, "step": step}
            provenance.record(self._record.attempt, started)
        job.console.say(f"Resuming {self.path} from step {step}." if step else f"The run is in {self.path}")
        self._record.begin_training(step, self._standing, survivor)
        job.cleanup.callback(self._log.close)
        self._log.begin(step, readers=lambda: EVERYONE)
        job.cleanup.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        self._course.lift_time_limit()

    def _standing(self) -> dict[str, Any]:
        return self._state.summary_fields() | {"last_step": self._started and self._started.last_step}

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Only steps of the registered models' parameters matter. A loss may run an optimizer of its own."""
        components = self._components
        course = self._course
        if not course.is_in_step:
            return
        if not components.has(optimizer):
            if components.is_left_out(optimizer):
                raise UserError(f"An optimizer, {type(optimizer).__name__}, is not registered. {REGISTER}")
            return
        if not course.calls:
            raise UserError(
                "optimizer.step() came before run.backward() in this step. "
                "Call run.backward() in place of loss.backward()."
            )
        self._gradients.note_update()

    def _after_write(self, checkpoint: Checkpoint) -> None:
        checkpoints.prune(self._folder, self._config.keep_checkpoints, also_kept=None)

    def _fail(self, error: Exception) -> None:
        if self._started:
            self._started.abandon(error)

    def _close(self, stop_reason: StopReason | None) -> None:
        course = self._started or self._course  # `_course` would take a stop for a `break`
        course.close(is_stopped=bool(stop_reason))
        self._job.world.on_root(lambda: self._conclude(stop_reason), "summary")

    def _conclude(self, stop_reason: StopReason | None) -> None:
        step = self._state.step
        agreement = self._checkpointer.agreement
        status = Status.STOPPED if stop_reason else Status.FINISHED
        message = f"Finished at step {step}."
        if stop_reason:
            first = f"Remove {self._folder.stop_file}, and run" if stop_reason is StopReason.STOP_FILE else "Run"
            message = f"Stopped and saved at step {step}. {first} the script again to go on."
        self._record.summarise(status, stop_reason or "completed", message, **agreement.summary_fields())
        self._record.note_ending(stop_reason, step)
        self._job.console.say(message)
        if agreement.checksum:
            self._job.console.say(agreement.describe(self._job.world.size))
