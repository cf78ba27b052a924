"""Writes the Slurm scripts and the configs into a folder, where you can edit and submit them."""

import sys
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.errors import UserError
from hvdtrain.files import shipped_dir
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import shell_word, show

TRAIN_PY = (
    'import sys\n\nfrom hvdtrain.cli import main\n\nif __name__ == "__main__":\n    main(["train", *sys.argv[1:]])\n'
)


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("init", __doc__)
    parser.add_argument("folder", type=path, help="the folder to write them into")
    folder: Path = parser.parse(arguments).folder
    files = {Path("train.py"): TRAIN_PY}
    for name, pattern in (("configs", "*.yaml"), ("slurm", "*.sh")):
        files |= {Path(name, source.name): source.read_text() for source in sorted(shipped_dir(name).glob(pattern))}
    # The scripts look here when no environment is active, as under sbatch --export=NONE.
    files[Path("slurm/python-path")] = sys.executable + "\n"
    try:
        for relative, text in files.items():
            target = folder / relative
            if target.exists():
                show(f"kept   {target}")
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            if target.suffix == ".sh":
                target.chmod(target.stat().st_mode | 0o111)
            show(f"wrote  {target}")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    show(f"Next: cd {shell_word(folder)} && sbatch slurm/mnist.sh")
    return 0
