import pytest


def slow(*values):
    """A case of a parametrized test that runs only under `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
