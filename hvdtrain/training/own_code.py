"""The user's Python, which no setting describes. A run keeps its source, and refuses to resume with other code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.components.source_code import SourceCode
from hvdtrain.config import Config
from hvdtrain.errors import UserError, unwritable_run_dir
from hvdtrain.files import write_text
from hvdtrain.migrations.run_folder import upgrade_fingerprints
from hvdtrain.models import behaviour, constructing, model_names, trust
from hvdtrain.models.card import Card
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.training.supplied import Supplied

MODEL = "model"
HOOKS = "hooks"


@dataclass(frozen=True)
class CodeRecord:
    fingerprints: dict[str, str] = field(default_factory=dict)  # by component
    changed_at: list[int] = field(default_factory=list)  # the steps at which the user accepted a change
    sources: dict[str, str] = field(default_factory=dict)  # by component. They go into files, and not into checkpoints

    def as_stored(self) -> dict[str, Any]:
        return {"fingerprints": self.fingerprints, "changed_at": self.changed_at}

    def save_sources(self, run: RunFolder) -> None:
        """Each version of each component gets a file."""
        for name, source in self.sources.items():
            path = run.source_file(name, self.fingerprints[name])
            try:
                if source and not path.exists():
                    run.code.mkdir(exist_ok=True)
                    write_text(path, source, durable=False)
            except OSError as error:
                raise unwritable_run_dir(run.code, error) from None


class OwnCode:
    def __init__(self, config: Config, supplied: Supplied, card: Card) -> None:
        self._card = card
        self._own_model = supplied.model
        self._code = {name: SourceCode(each) for name, each in _components(config, supplied, card).items()}
        # The values around hooks are their state.
        self._fingerprints = {name: code.fingerprint(with_values=name != HOOKS) for name, code in self._code.items()}

    def record(self, changed_at: Sequence[int] = ()) -> CodeRecord:
        sources = {name: "\n\n".join(code.texts()) for name, code in self._code.items()}
        return CodeRecord(self._fingerprints, list(changed_at), sources)

    def changed_since(self, record: CodeRecord, run: RunFolder) -> list[str]:
        """The components that differ. The model may be rewritten, as long as it computes the same."""
        then = upgrade_fingerprints(record.fingerprints, self._fingerprints, self._code, run)
        changed = [name for name, now in self._fingerprints.items() if then.get(name, now) != now]
        if behaviour.predicts_otherwise(self._card, self._own_model):
            return list(dict.fromkeys([MODEL, *changed]))
        if MODEL in changed and behaviour.trains_as_before(self._card, self._own_model):
            changed.remove(MODEL)
        return changed


def refusal(changed: list[str], run: RunFolder) -> UserError:
    return UserError(
        f"The Python code of the {' and the '.join(changed)} has changed since {run.path} began, or a value that it "
        f"reads has. Restore it ({run.code} has the source), or train the new code in a new --run-dir. "
        f"{trust.where_copies_are(run)}To go on with the new code in this run, {behaviour.ACCEPT}."
    )


def _components(config: Config, supplied: Supplied, card: Card) -> dict[str, Any]:
    found: dict[str, Any] = {HOOKS: [type(hook) for hook in supplied.hooks]}
    for component in supplied.components(config):
        if component.is_own:
            given = getattr(supplied, component.kind)
            found[component.kind] = component.factory if given is None else given
    if supplied.train_data is not None:
        found["training transform"] = _transform(supplied.train_data)
        found["validation transform"] = _transform(supplied.val_data)
    if model_names.is_users(card.model):
        found[MODEL] = constructing.with_factory(card, supplied.model)
    return found


def _transform(dataset: Any) -> Any:
    owners = dataset, getattr(dataset, "dataset", None)  # a Subset has one inside it
    found = (getattr(owner, name, None) for owner in owners for name in ("transform", "transforms"))
    return next((each for each in found if each is not None), None)
