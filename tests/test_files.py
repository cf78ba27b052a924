"""Where the cache lies."""

import os
import pwd
import tempfile

import pytest

from hvdtrain.files import cache_dir


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "home/.cache/hvdtrain"),
        ({"XDG_CACHE_HOME": "{root}/xdg"}, "xdg/hvdtrain"),
        ({"XDG_CACHE_HOME": "{root}/xdg", "HVDTRAIN_CACHE": "~/chosen"}, "home/chosen"),
        ({"HOME": "/proc/absent"}, f"hvdtrain-{os.getuid()}"),
    ],
)
def test_the_cache_follows_the_variables(variables, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    defaults = {"HOME": "{root}/home", "XDG_CACHE_HOME": "", "HVDTRAIN_CACHE": ""}
    for name, value in (defaults | variables).items():
        monkeypatch.setenv(name, value.format(root=tmp_path))
    assert cache_dir() == tmp_path / expected


def test_a_user_without_a_home_gets_a_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME", "HVDTRAIN_CACHE"):
        monkeypatch.delenv(name, raising=False)
    assert cache_dir() == tmp_path / f"hvdtrain-{os.getuid()}"
