"""A line of metrics.jsonl."""

import json
from typing import Any

Line = dict[str, Any]


def parse_line(raw: bytes) -> Line | None:
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
