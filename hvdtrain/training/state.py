"""What a run remembers besides its weights."""

from dataclasses import dataclass, field
from typing import Any

from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state.checkpoints import path_for


@dataclass
class RunState:
    """The same on every rank, but for `metrics_bytes`. Checkpoints store it: a new field needs a default."""

    step: int = 0
    validated_step: int | None = None
    validation: dict[str, Any] = field(default_factory=dict)
    best_by: str = ""  # the metric that chose the best so far, which may not be the one that was asked for
    best_step: int | None = None
    best_top1: float | None = None  # at that step
    best_value: float | None = None  # of that metric, at that step
    best_regular_value: float | None = None  # the same without the validations that --max-steps adds
    stale_validations: int = 0  # since that one
    ended_by: str = ""  # what finished the run ahead of its schedule, for good
    has_learned: bool = False  # it was clearly above chance at some time
    at_chance: str | None = None  # the warning, while it holds
    skipped_rows: list[int] = field(default_factory=list)
    metrics_bytes: int = 0
    images_per_second: float | None = None
    hardware: str = ""
    batch_size: int = 0
    threads: int = 1
    has_spare_memory: bool = False
    fails_on_channels_last: bool = False  # the user's code does
    own_code: dict[str, str] = field(default_factory=dict)  # the fingerprint of each component
    code_changed_at: list[int] = field(default_factory=list)  # the steps at which the user accepted a change
    hooks: dict[str, Any] = field(default_factory=dict)  # the state of each

    def __post_init__(self) -> None:
        if self.best_value is None:  # older runs went by top-1
            self.best_value = self.best_regular_value = self.best_top1

    def forget_best_metric(self) -> None:
        """The best weights stay until the next validation."""
        self.best_value = self.best_regular_value = self.best_top1 = None
        self.stale_validations = 0

    def is_finished(self, last_step: int) -> bool:
        return bool(self.ended_by) or self.step >= last_step

    def summary_fields(self, run: RunFolder) -> dict[str, Any]:
        best = None if self.best_step is None else path_for(run, self.best_step).name
        fields = {"step": self.step, "batch_size": self.batch_size, "skipped_images": len(self.skipped_rows)}
        scores = {**self.validation, "validated_step": self.validated_step, "best_top1": self.best_top1}
        scores |= {"best_step": self.best_step, "best_value": self.best_value, "at_chance": self.at_chance}
        scores |= {"best_by": self.best_by, "code_changed_at": self.code_changed_at}
        return {**fields, **scores, "best_checkpoint": best, "images_per_second": self.images_per_second}
