"""A validation during the run, and all that follows from it. Either all of that counts, or a resume does it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.evaluation.validation import Validator
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.totals import Totals
from hvdtrain.training.best import BestWeights
from hvdtrain.training.early_stopping import EarlyStopping
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.published import PublishedWeights
from hvdtrain.training.reporter import Reporter
from hvdtrain.training.step import Trainer


@dataclass
class Validation:
    """Runs the validations, and keeps the metrics of the latest."""

    trainer: Trainer
    validator: Validator
    new_evaluator: Callable[[], Evaluator]
    weights: PublishedWeights
    hooks: Hooks
    best: BestWeights
    early_stopping: EarlyStopping
    reporter: Reporter
    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def ended_by(self) -> str:
        return self.early_stopping.ended_by

    def run(self, vote: Callable[[], Votes]) -> Totals:
        """Every rank must call it."""
        state = self.trainer.state
        agreement = self.trainer.backward.sync.check_weights(state.step)
        evaluator = self.new_evaluator()
        with self.weights.in_model() as model:
            metrics = self.validator.run(model, evaluator, vote)
        validated = self.weights.copy()  # before a hook can change them
        time_spent = self.reporter.time_since_validation()
        metrics |= self.hooks.after_validation(metrics)
        with state.committing():
            self.step = state.step
            self.metrics = metrics
            self.weights.keep(validated)
            self.best.consider(state.step, metrics, validated, self.weights.card())
            self.early_stopping.consider(state.step, metrics)
            self.reporter.log_validation(metrics | agreement.metrics(), time_spent)
        self.reporter.show_results(metrics, self.best.main_value)
        return evaluator.totals

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.metrics = state["metrics"]

    def summary_fields(self) -> dict[str, Any]:
        return self.metrics | {"validated_step": self.step}
