"""This rank's batch for each step, loaded and copied to the device ahead of its use."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from hvdtrain.config.tasks import REGRESSION
from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import StepPlan
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.training.profiling import profiled


@dataclass(frozen=True)
class Batches:
    job: Job
    schedule: Schedule
    dataset: Dataset
    rows: slice  # this rank's, of each global batch
    loader: Loader
    skipped: SkippedImages
    run: RunFolder

    def starting_at(self, first_step: int) -> Generator[Batch, None, None]:
        job = self.job
        schedule = self.schedule
        config = schedule.config
        steps = range(first_step, schedule.last_step)
        order = self._order()
        requests = (order.request(step, self.rows, schedule.image_size(step)) for step in steps)
        batches = copied_ahead(self.loader.batches(requests), job.topology.device)
        if config.profile:
            batches = profiled(batches, job, self.run.path / "profile", len(steps))
        with closing(batches):
            for _ in steps:
                with job.heartbeat.doing(Phase.LOADING_DATA):
                    batch = next(batches)
                self.skipped.note(batch.skipped)
                yield batch

    def _order(self) -> StepPlan:
        config = self.schedule.config
        labels = self.dataset.train_labels  # noise has none
        is_balanced = config.balanced_sampling and len(labels) and config.task != REGRESSION
        balance_by = labels if is_balanced else None
        return StepPlan(
            self.dataset.train_rows, self.schedule.global_batch_size, config.seed, config.repeats, balance_by
        )
