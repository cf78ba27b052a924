"""Unreadable images: each is named once and counted, and too many stop the run."""

from hvdtrain.data.reader import Skipped
from hvdtrain.errors import JobError
from hvdtrain.job.lifecycle import Job

ALWAYS_ALLOWED = 5  # so that a small data set survives a few
NAMED_IN_LOG = 100


class SkippedImages:
    def __init__(self, job: Job, rows: list[int], samples: int, max_share: float) -> None:
        """`rows` are those known from earlier, and grow in place."""
        self._job, self._rows, self._known = job, rows, set(rows)
        self._samples, self._allowed = samples, max(ALWAYS_ALLOWED, max_share * samples) if max_share else 0
        self.unshared: list[Skipped] = []

    def note(self, found: list[Skipped]) -> None:
        self.unshared += [image for image in found if image.row not in self._known]

    def share(self) -> None:
        """Every rank calls it, once any has voted that it has some."""
        found = {image.row: image for images in self._job.world.gather(self.unshared, "skipped") for image in images}
        self.unshared = []
        for image in found.values():
            self._known.add(image.row)
            self._rows.append(image.row)
            line = f"WARNING: skipping the unreadable image {image.name}: {image.reason}"
            if len(self._rows) <= NAMED_IN_LOG:
                self._job.console.say(line)
            else:
                self._job.console.record(line + "\n")
        if len(self._rows) > self._allowed:
            raise JobError(
                f"{len(self._rows)} of {self._samples} images are unreadable, the last {image.name} ({image.reason}). "
                "`hvdtrain doctor --check-data` lists them all. Mend them, or raise --max-skipped-share."
            )
