"""The user's Python, which no setting describes. A run keeps its source, and refuses to resume with other code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.components.source_code import SourceCode
from hvdtrain.config import Config
from hvdtrain.errors import UserError, unwritable_run_dir
from hvdtrain.files import write_text
from hvdtrain.models import behaviour, building
from hvdtrain.models.card import Card
from hvdtrain.training.supplied import Supplied

MODEL = "model"
HOOKS = "hooks"
TEXT_CHECKSUM_LENGTH = 8  # older releases stored those, and a comment changed them


class OwnCode:
    def __init__(self, config: Config, supplied: Supplied, card: Card, folder: Path) -> None:
        self._card = card
        self._own_model = supplied.model
        self._folder = folder
        self._code = {name: SourceCode(each) for name, each in _components(config, supplied, card).items()}
        # The values around hooks are their state.
        self.fingerprints = {name: code.fingerprint(with_values=name != HOOKS) for name, code in self._code.items()}

    def changed_since(self, then: Mapping[str, str]) -> list[str]:
        """The components that differ. The model may be rewritten, as long as it computes the same."""
        changed = [name for name in self._code if name in then and self._is_edited(name, then[name])]
        if behaviour.predicts_otherwise(self._card, self._own_model):
            return list(dict.fromkeys([MODEL, *changed]))
        if MODEL in changed and behaviour.trains_as_before(self._card, self._own_model):
            changed.remove(MODEL)
        return changed

    def save(self) -> None:
        """Each version of each component gets a file."""
        for name, code in self._code.items():
            path = self._path(name, self.fingerprints[name])
            try:
                if (texts := code.texts()) and not path.exists():
                    self._folder.mkdir(exist_ok=True)
                    write_text(path, "\n\n".join(texts), durable=False)
            except OSError as error:
                raise unwritable_run_dir(self._folder, error) from None

    def _is_edited(self, name: str, then: str) -> bool:
        if len(then) == TEXT_CHECKSUM_LENGTH:
            return self._code[name].departs_from([self._path(name, then)])
        return then != self.fingerprints[name]

    def _path(self, name: str, fingerprint: str) -> Path:
        return self._folder / f"{name.replace(' ', '-')}-{fingerprint}.py"


def refusal(changed: list[str], run_dir: Path) -> UserError:
    return UserError(
        f"The Python code of the {' and the '.join(changed)} has changed since {run_dir} began, or a value that it "
        f"reads has. Restore it ({run_dir / 'code'} has the source), or train the new code in a new --run-dir. "
        f"To go on with the new code in this run, {behaviour.ACCEPT}."
    )


def _components(config: Config, supplied: Supplied, card: Card) -> dict[str, Any]:
    found: dict[str, Any] = {HOOKS: [type(hook) for hook in supplied.hooks]}
    for part in supplied.parts(config):
        if part.is_own:
            given = getattr(supplied, part.kind)
            found[part.kind] = part.factory if given is None else given
    if supplied.train_data is not None:
        found["training transform"] = _transform(supplied.train_data)
        found["validation transform"] = _transform(supplied.val_data)
    if building.is_users(card.model):
        found[MODEL] = building.with_factory(card, supplied.model)
    return found


def _transform(dataset: Any) -> Any:
    owners = dataset, getattr(dataset, "dataset", None)  # a Subset has one inside it
    found = (getattr(owner, name, None) for owner in owners for name in ("transform", "transforms"))
    return next((each for each in found if each is not None), None)
