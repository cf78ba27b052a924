"""What each run was last submitted with. It is kept in the user's cache, since it can name a script to run."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hvdtrain.errors import UserError
from hvdtrain.files import private_cache_dir, read_json, write_json
from hvdtrain.runtime.folder.run_folder import RunFolder

OF_ONE_JOB = re.compile(r"-H|--hold|--(dependency|begin)=.*")  # these options are not reused for a later submission


class Allocation(NamedTuple):
    options: list[str]  # of sbatch
    script: str
    launch_flags: list[str]

    def remember(self, run: RunFolder) -> None:
        lasting = self._replace(options=[word for word in self.options if not OF_ONE_JOB.fullmatch(word)])
        with suppress(OSError, UserError):
            write_json(_file_of(run), lasting._asdict(), durable=False)


def recall(run: RunFolder) -> Allocation | None:
    stored = read_json(_file_of(run))
    return Allocation(**stored) if stored else None


def _file_of(run: RunFolder) -> Path:
    return private_cache_dir("allocations") / hashlib.sha256(os.fsencode(run.path.resolve())).hexdigest()
