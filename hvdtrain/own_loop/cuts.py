"""How each size of global batch in a loop is cut into micro-batches. A resume keeps those cuts."""

from dataclasses import asdict, replace
from typing import Any

from hvdtrain.config import Config
from hvdtrain.runtime.gradients.cut import DETERMINISTIC_SIZE, Cut
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.run_state import RunState


class Cuts:
    def __init__(self, job: Job, config: Config, state: RunState, trains_batch_norm: bool) -> None:
        self._job = job
        self._config = config
        self._state = state
        self._trains_batch_norm = trains_batch_norm
        self._stored: dict[int, Cut] = {}
        self._in_use: dict[int, MicroBatching] = {}

    def of(self, samples: int) -> MicroBatching:
        if samples not in self._in_use:
            cut = self._choose(samples)
            self._in_use[samples] = MicroBatching(self._job.world, self._job.console.say, cut, way_to=_way_to)
            self._describe(cut)
        return self._in_use[samples]

    def state_dict(self) -> dict[int, dict[str, Any]]:
        cuts = self._stored | {samples: each.cut for samples, each in list(self._in_use.items())}
        return {samples: asdict(cut) for samples, cut in cuts.items()}

    def load_state_dict(self, state: dict[int, dict[str, Any]]) -> None:
        self._stored = {samples: Cut.from_stored(cut) for samples, cut in state.items()}

    def summary_fields(self) -> dict[str, Any]:
        cuts = self.state_dict().values()
        first = next(iter(cuts), {})
        return {
            "global_batch_size": first.get("samples"),
            "micro_batch_size": first.get("size"),
            "micro_batch_size_changed_at": sorted({step for cut in cuts for step in cut["changed_at"]}),
        }

    def _choose(self, samples: int) -> Cut:
        """A size that the user has given never changes. Any other may be halved when memory runs out."""
        size = self._config.micro_batch_size
        stored = self._stored.get(samples)
        if stored and size == "auto":
            return stored
        whole = Cut.at(samples, samples, trains_batch_norm=self._trains_batch_norm)
        if size == "auto" and not self._config.deterministic:
            return whole.recounted(self._job.world.size)
        cut = replace(whole.resized(DETERMINISTIC_SIZE if size == "auto" else size), is_fixed=True)
        if not stored:
            return cut
        cut = replace(cut, changed_at=stored.changed_at)
        if stored.count == cut.count:
            return cut
        self._job.console.say(f"WARNING: The micro-batch size was {stored.size}, so the result changes from here on.")
        return cut.noting_change(self._state.step)

    def _describe(self, cut: Cut) -> None:
        ranks = self._job.world.size
        text = f"A global batch of {cut.samples} has micro-batches of {cut.size}."
        if not cut.is_fixed and cut.is_repeatable:
            text += f" To repeat this run on any number of ranks, give micro_batch_size={cut.size}."
        if cut.count < ranks:
            text += f" {ranks - cut.count} of the {ranks} ranks get none, and are idle."
        self._job.console.say(text)


def _way_to(cut: Cut, size: int) -> str:
    return f"give open_run micro_batch_size={size} ({cut.price_of(size)})"
