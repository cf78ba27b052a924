"""MLflow and Weights & Biases. Their own variables, such as MLFLOW_TRACKING_URI and WANDB_MODE, say where runs go."""

import glob
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, ClassVar, Protocol

from hvdtrain import extras
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED, Status, UserError
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.text import shell_word

PROJECT = "hvdtrain"
Point = tuple[int, dict[str, float]]  # a step, and its metrics
Sent = dict[str, int]  # for each metric, the last step that a tracker has


class Tracker(Protocol):
    RUN_VARIABLE: ClassVar[str]  # names a run there, for ours to go into
    AXES: ClassVar[tuple[str, ...]]  # metrics that every point repeats
    place: str  # where the run is, once it is open

    def __init__(self, run: RunFolder, key: str, name: str) -> None:
        """`key` is the same for every attempt of the run."""

    def open(self, settings: dict[str, Any]) -> Sent:
        """Finds the run there, or makes it. After any error, it is called again."""

    def send(self, points: list[Point], sent: Sent) -> None:
        """`sent` includes these points."""

    def close(self, status: Status | None, summary: dict[str, Any]) -> None:
        """A run that goes on has no status."""

    @staticmethod
    def spelling(metric: str) -> str: ...


class MLflow:
    RUN_VARIABLE: ClassVar[str] = "MLFLOW_RUN_ID"
    AXES: ClassVar[tuple[str, ...]] = ()
    KEY = "hvdtrain.key"
    STATUS = {Status.FINISHED: "FINISHED", Status.STOPPED: "KILLED", Status.FAILED: "FAILED"}  # noqa: RUF012
    MOST_METRICS = 1000  # in one request, as is the next
    MOST_PARAMETERS = 100
    LONGEST_NAME = 250
    LONGEST_VALUE = 5000

    def __init__(self, run: RunFolder, key: str, name: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own would take minutes to give up
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        self._mlflow = extras.load("mlflow", "MLflow")
        self.place = self._mlflow.get_tracking_uri()
        self._folder = run
        self._key = key
        self._name = name

    def open(self, settings: dict[str, Any]) -> Sent:
        client = self._mlflow.MlflowClient()
        self._client = client
        run = self._given_run() or self._own_run()
        self._id = run.info.run_id
        known = run.data.params
        client.update_run(self._id, "RUNNING")
        texts = {name: str(value)[: self.LONGEST_VALUE] for name, value in settings.items()}
        new = [self._mlflow.entities.Param(name, text) for name, text in texts.items() if name not in known]
        for first in range(0, len(new), self.MOST_PARAMETERS):
            client.log_batch(self._id, params=new[first : first + self.MOST_PARAMETERS])
        # A parameter can never change there, though a resume may change a setting.
        tags = {self.KEY: self._key}
        for name, text in texts.items():
            has_changed = known.get(name, text) != text
            if has_changed or f"now.{name}" in run.data.tags:
                tags[f"now.{name}"] = text
        self._tag(tags)
        return {metric.key: metric.step for metric in run.data.to_proto().metrics}  # each at its last step

    def send(self, points: list[Point], sent: Sent) -> None:
        now = int(1000 * time.time())
        records = []
        for step, metrics in points:
            records += [self._mlflow.entities.Metric(name, value, now, step) for name, value in metrics.items()]
        for first in range(0, len(records), self.MOST_METRICS):
            self._client.log_batch(self._id, records[first : first + self.MOST_METRICS])

    def close(self, status: Status | None, summary: dict[str, Any]) -> None:
        if status:
            self._tag({f"summary.{name}": value for name, value in summary.items()})
            self._client.set_terminated(self._id, self.STATUS[status], _milliseconds(cost.span(self._folder)[1]))

    @staticmethod
    def spelling(metric: str) -> str:
        return re.sub(r"[^\w-]", "_", metric)[: MLflow.LONGEST_NAME] or "_"

    def _given_run(self) -> Any:
        if not (given := os.environ.get(self.RUN_VARIABLE)):
            return None
        run = self._client.get_run(given)
        _refuse_another(self.RUN_VARIABLE, run.data.tags.get(self.KEY), self._key)
        return run

    def _own_run(self) -> Any:
        experiment = self._experiment()
        if found := self._client.search_runs([experiment], f"tags.`{self.KEY}` = '{self._key}'"):
            return found[0]
        began = _milliseconds(cost.span(self._folder)[0])
        return self._client.create_run(experiment, began, tags={self.KEY: self._key}, run_name=self._name)

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        existing = self._client.get_experiment_by_name(name)
        if existing and existing.lifecycle_stage == "deleted":
            restore = f"mlflow experiments restore --experiment-id {shell_word(existing.experiment_id)}"
            raise UserError(
                f"The experiment {name} is deleted. Name another in MLFLOW_EXPERIMENT_NAME, or run `{restore}`"
            )
        return existing.experiment_id if existing else self._client.create_experiment(name)

    def _tag(self, values: dict[str, Any]) -> None:
        tags = []
        for name, value in values.items():
            spelt = ".".join(map(self.spelling, name.split(".", 1)))
            tags.append(self._mlflow.entities.RunTag(spelt[: self.LONGEST_NAME], str(value)[: self.LONGEST_VALUE]))
        if tags:
            self._client.log_batch(self._id, tags=tags)


class WeightsAndBiases:
    """Offline there is no server to ask what it has. So each attempt writes the whole run, and removes the last."""

    EXIT_CODES = {Status.STOPPED: EXIT_STOPPED, Status.FAILED: EXIT_FAILED}  # noqa: RUF012
    RUN_VARIABLE: ClassVar[str] = "WANDB_RUN_ID"
    AXES: ClassVar[tuple[str, ...]] = ("epoch",)  # it charts one metric against another only from rows with both
    KEY = "hvdtrain_key"
    SENT = "hvdtrain_sent"

    def __init__(self, run: RunFolder, key: str, name: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = extras.load("wandb", "Weights & Biases")
        self._key = key
        self._name = name
        self._folder = os.environ.get("WANDB_DIR") or run.path
        self._id = os.environ.get(self.RUN_VARIABLE) or key
        self._run: Any = None
        self.place = ""

    def open(self, settings: dict[str, Any]) -> Sent:
        # What it would record by itself is of this process, and not of the training.
        bare = {"console": "off", "disable_git": True, "save_code": False, "x_save_requirements": False}
        bare |= {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
        self._run = self._run or self._wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            id=self._id,
            name=os.environ.get("WANDB_NAME") or self._name,
            dir=self._folder,
            resume="allow",
            reinit="create_new",
            settings=self._wandb.Settings(**bare),
        )
        _refuse_another(self.RUN_VARIABLE, self._run.summary.get(self.KEY), self._key)
        self._run.summary[self.KEY] = self._key
        self.place = str(Path(self._run.dir).parent) if self._run.offline else self._run.url
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own steps cannot repeat, and a validation's does
        if self._run.offline:
            current = Path(self._run.dir).parent
            for earlier in set(current.parent.glob(f"offline-run-*-{glob.escape(self._id)}")) - {current}:
                shutil.rmtree(earlier, ignore_errors=True)
        return json.loads(self._run.summary.get(self.SENT, "{}"))

    def send(self, points: list[Point], sent: Sent) -> None:
        for step, metrics in points:
            self._run.log({"step": step, **metrics})
        self._run.summary[self.SENT] = json.dumps(sent)

    def close(self, status: Status | None, summary: dict[str, Any]) -> None:
        run = self._run
        self._run = None
        run.summary.update(summary)
        run.finish(self.EXIT_CODES.get(status or Status.FINISHED, EXIT_FINISHED))

    @staticmethod
    def spelling(metric: str) -> str:
        return metric


def _refuse_another(variable: str, key_there: str | None, key: str) -> None:
    if key_there not in (None, key):
        raise UserError(f"{variable} names a run that holds another run folder's metrics. Unset it, or name another")


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
