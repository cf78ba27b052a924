import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hvdtrain import extras
from hvdtrain.errors import UserError
from hvdtrain.spreadsheet import as_text


def test_the_extras_are_those_that_the_package_declares():
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for extra, packages in extras.EXTRAS.items():
        assert tuple(Requirement(line).name for line in declared["optional-dependencies"][extra]) == packages


def test_a_missing_package_gives_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r"^--plot needs an optional package. Run: pip install matplotlib$"):
        extras.load("matplotlib.figure", "--plot")


def test_a_folder_with_a_packages_name_is_not_the_package(monkeypatch, tmp_path):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UserError, match="pip install wandb"):
        extras.require("wandb", "Tracking")


def test_only_a_name_that_a_spreadsheet_would_run_is_changed():
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", "\t1", "\r1"]
    assert [as_text(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    assert [as_text(cell) for cell in ("cat", "a=b", "")] == ["cat", "a=b", ""]
