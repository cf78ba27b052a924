"""MLflow and Weights & Biases. Their own variables, such as MLFLOW_TRACKING_URI and WANDB_MODE, say where runs go."""

import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, Protocol

from hvdtrain import extras
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED, Status
from hvdtrain.runtime.folder.run_folder import RunFolder

PROJECT = "hvdtrain"
Point = tuple[int, dict[str, float]]  # a step, and its metrics
Sent = dict[str, int]  # for each metric, the last step that a tracker has


class Tracker(Protocol):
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
        self._key = key
        self._name = name

    def open(self, settings: dict[str, Any]) -> Sent:
        client = self._mlflow.MlflowClient()
        self._client = client
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.`hvdtrain.key` = '{self._key}'")
        if found:
            run = found[0]
        else:
            run = client.create_run(experiment, tags={"hvdtrain.key": self._key}, run_name=self._name)
        self._id = run.info.run_id
        known = run.data.params
        client.update_run(self._id, "RUNNING")
        texts = {name: str(value)[: self.LONGEST_VALUE] for name, value in settings.items()}
        new = [self._mlflow.entities.Param(name, text) for name, text in texts.items() if name not in known]
        for first in range(0, len(new), self.MOST_PARAMETERS):
            client.log_batch(self._id, params=new[first : first + self.MOST_PARAMETERS])
        # A parameter can never change there, though a resume may change a setting.
        tags = {}
        for name, text in texts.items():
            has_changed = known.get(name, text) != text
            if has_changed or f"now.{name}" in run.data.tags:
                tags[f"now.{name}"] = text
        self._tag(tags)
        sent = {}
        for name in run.data.metrics:
            sent[name] = max(each.step for each in client.get_metric_history(self._id, name))
        return sent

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
            self._client.set_terminated(self._id, self.STATUS[status])

    @staticmethod
    def spelling(metric: str) -> str:
        return re.sub(r"[^\w-]", "_", metric)[: MLflow.LONGEST_NAME] or "_"

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        existing = self._client.get_experiment_by_name(name)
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
    SENT = "hvdtrain_sent"

    def __init__(self, run: RunFolder, key: str, name: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = extras.load("wandb", "Weights & Biases")
        self._key = key
        self._name = name
        self._folder = os.environ.get("WANDB_DIR") or run.path
        self._run: Any = None

    def open(self, settings: dict[str, Any]) -> Sent:
        # What it would record by itself is of this process, and not of the training.
        bare = {"console": "off", "disable_git": True, "save_code": False, "x_save_requirements": False}
        bare |= {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
        self._run = self._run or self._wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            id=self._key,
            name=os.environ.get("WANDB_NAME") or self._name,
            dir=self._folder,
            resume="allow",
            reinit="create_new",
            settings=self._wandb.Settings(**bare),
        )
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own steps cannot repeat, and a validation's does
        if self._run.offline:
            current = Path(self._run.dir).parent
            for earlier in set(current.parent.glob(f"offline-run-*-{self._key}")) - {current}:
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


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
