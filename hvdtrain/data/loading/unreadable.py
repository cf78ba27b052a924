"""Unreadable images: each is named once and counted, and too many stop the run."""

import numpy as np

from hvdtrain.data.loading.decoding import Picture, UnreadableImage
from hvdtrain.data.loading.reader import Skipped
from hvdtrain.data.loading.skipping import check_unreadable, classes_of
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.runtime.job import Job

NAMED_IN_LOG = 100
ADVICE = (
    "`hvdtrain doctor --check-data` lists them all. "
    "Fix them, or raise --max-skipped-share; from 0.5 on, it also lets a class lose its images."
)


class SkippedImages:
    def __init__(self, job: Job, dataset: Dataset, max_fraction: float) -> None:
        self._job = job
        self._rows: list[int] = []
        self._known: set[int] = set()
        self._dataset = dataset
        self._max_fraction = max_fraction
        self.unreported: list[Skipped] = []

    def state_dict(self) -> dict[str, list[int]]:
        return {"rows": self._rows}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self._rows = state["rows"]
        self._known = set(self._rows)

    def summary_fields(self) -> dict[str, int]:
        return {"skipped_images": len(self._rows)}

    def note(self, found: list[Skipped]) -> None:
        self.unreported += [image for image in found if image.row not in self._known]

    def report(self) -> None:
        """Every rank calls it, once any has voted that it has some."""
        found = {image.row: image for images in self._job.world.gather(self.unreported, "skipped") for image in images}
        self.unreported = []
        for image in found.values():
            self._known.add(image.row)
            self._rows.append(image.row)
            line = f"WARNING: skipping the unreadable image {image.name}: {image.reason}"
            if len(self._rows) <= NAMED_IN_LOG:
                self._job.console.say(line)
            else:
                self._job.console.record(line)
        if problem := self._problem():
            raise JobError(f"{problem} The last was {image.name} ({image.reason}). {ADVICE}")

    def check_earlier(self) -> None:
        """A run that was stopped for its unreadable images goes on only once enough of them have been fixed."""
        if not self._rows or not self._problem():
            return
        self._rows = self._job.world.on_root(lambda: list(filter(self._is_unreadable, self._rows)), "unreadable")
        self._known = set(self._rows)
        if problem := self._problem():
            raise JobError(f"{problem} {ADVICE}")

    def _is_unreadable(self, row: int) -> bool:
        self._job.heartbeat.beat()
        try:
            Picture(self._dataset.source.load(row)[0]).exact()
        except UnreadableImage:
            return True
        return False

    def _problem(self) -> str:
        dataset = self._dataset
        labels = self._dataset.source.labels
        classes = classes_of(labels, dataset.num_targets)
        is_unreadable = np.zeros(len(labels), bool)
        is_unreadable[self._rows] = True
        for split, rows in (("training", dataset.train_rows), ("validation", dataset.val_rows)):
            chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            lost = classes[chosen][is_unreadable[chosen]].tolist()
            if problem := check_unreadable(split, labels[chosen], lost, dataset.classes, self._max_fraction):
                return problem
        return ""
