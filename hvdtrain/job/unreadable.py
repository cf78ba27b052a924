"""Unreadable images: each is named once and counted, and too many stop the run."""

import numpy as np

from hvdtrain.data.reader import Skipped
from hvdtrain.data.skipping import check_unreadable
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.job.lifecycle import Job

NAMED_IN_LOG = 100


class SkippedImages:
    def __init__(self, job: Job, rows: list[int], dataset: Dataset, max_share: float) -> None:
        """`rows` are those known from earlier, and grow in place."""
        self._job = job
        self._rows = rows
        self._known = set(rows)
        self._dataset = dataset
        self._max_share = max_share
        self.unshared: list[Skipped] = []

    def note(self, found: list[Skipped]) -> None:
        self.unshared += [image for image in found if image.row not in self._known]

    def share(self) -> None:
        """Every rank calls it, once any has voted that it has some."""
        found = {image.row: image for images in self._job.world.gather(self.unshared, "skipped") for image in images}
        self.unshared = []
        for count, image in enumerate(found.values(), len(self._rows) + 1):
            line = f"WARNING: skipping the unreadable image {image.name}: {image.reason}"
            if count <= NAMED_IN_LOG:
                self._job.console.say(line)
            else:
                self._job.console.record(line + "\n")
        if problem := self._problem([*self._rows, *found]):
            raise JobError(
                f"{problem} The last was {image.name} ({image.reason}). `hvdtrain doctor --check-data` lists them all. "
                "Fix them, or raise --max-skipped-share; from 0.5 on, it also lets a class lose its images."
            )
        # Only now, or a resume would take the same images for known, and go on without them.
        self._known.update(found)
        self._rows.extend(found)

    def _problem(self, unreadable: list[int]) -> str:
        dataset, labels = self._dataset, self._dataset.source.labels
        is_unreadable = np.zeros(len(labels), bool)
        is_unreadable[unreadable] = True
        for split, rows in (("training", dataset.train_rows), ("validation", dataset.val_rows)):
            chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            lost = labels[chosen][is_unreadable[chosen]].tolist()
            if problem := check_unreadable(split, labels[chosen], lost, dataset.classes, self._max_share):
                return problem
        return ""
