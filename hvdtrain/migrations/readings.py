"""How earlier releases read the same files. A run goes on with the reading that it began with."""

from typing import Any

READING_VERSION = 5  # raise it when the same files would be read otherwise, so that they are read again
BEFORE_IT_WAS_RECORDED = 4


def earlier_readings(version: int) -> list[dict[str, Any]]:
    """Changes to the request, to be tried in turn until one gives the fingerprint of a run or a pack."""
    if version == READING_VERSION:
        return []
    as_written = {"literal_labels": True, "turns_upright": False}  # 1.0e+00 was a name, and EMNIST lay transposed
    return [
        {},
        as_written,
        as_written | {"split_column": "none"},  # fewer headings were taken for a split
        as_written | {"split_values": "train,val,test"},  # the Hub's dev and eval were not read as splits
    ]


def reading_version_of(pack_manifest: dict[str, Any]) -> int:
    return int(pack_manifest.get("reading_version", BEFORE_IT_WAS_RECORDED))
