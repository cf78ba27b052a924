"""Downloads a model's files from the Hugging Face Hub. All files of one model arrive in one folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hvdtrain.errors import UserError

SHOWN_LINES = 2  # the first has only the HTTP status


class AbsentFile(UserError):
    pass


def download(name: str, files: Sequence[str], offline: bool) -> Path:
    """The first of those files that the model has."""
    absences = []
    for file in files:
        try:
            return _download(name, file, offline)
        except AbsentFile as error:
            absences.append(error)
    raise UserError(absences[0])


def download_if_there(name: str, file: str, offline: bool) -> None:
    with suppress(AbsentFile):
        _download(name, file, offline)


def _download(name: str, file: str, offline: bool) -> Path:
    import huggingface_hub.utils
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    huggingface_hub.utils.disable_progress_bars()
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, local_files_only=offline))
    except Exception as error:  # its errors have no common base
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        why = "it is not on disk, and the run is offline" if offline else " ".join(lines[:SHOWN_LINES]).rstrip(".")
        fix = f"Check the name; on a login node, `hf download {name}` puts it on disk."
        if isinstance(error, GatedRepoError):
            fix = "Accept the model's terms on its page, and log in with `hf auth login` or HF_TOKEN."
        kind = AbsentFile if isinstance(error, EntryNotFoundError) else UserError
        raise kind(f"{name} is not a local folder, and cannot be fetched from huggingface.co: {why}. {fix}") from None
