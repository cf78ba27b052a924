"""Parses YAML into its nodes, at a cost that the length of the text bounds."""

from typing import Any

import yaml

MAX_REPEATED_CHARACTERS = 10_000


class _Loader(yaml.BaseLoader):
    _repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._repeated += _characters(node)
            if self._repeated > MAX_REPEATED_CHARACTERS:
                problem = f"aliases repeat over {MAX_REPEATED_CHARACTERS:,} characters"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
        return node


def compose(text: str) -> yaml.Node | None:
    """Scalars stay text. Raises YAMLError, or RecursionError for what is nested too deeply."""
    return yaml.compose(text, _Loader)


def _characters(part: Any) -> int:
    """Of a node, or of a mapping's pair of nodes."""
    content = part if isinstance(part, tuple) else part.value
    return 1 + (len(content) if isinstance(content, str) else sum(map(_characters, content)))
