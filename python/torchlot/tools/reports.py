"""Formatting shared by the reports: labels, tables and JSON."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any


class Report:
    """A dataclass that prints as text, and converts to JSON."""

    def to_dict(self: Any) -> dict[str, Any]:
        """The fields as plain data. An infinite number becomes None, since JSON has no infinity."""
        return dataclasses.asdict(
            self, dict_factory=lambda fields: {k: None if v == math.inf else v for k, v in fields}
        )

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


def format_stream_label(name: str | None, index: int) -> str:
    return escape_unprintable(name) if name else f"stream {index}"


def escape_unprintable(text: str) -> str:
    """Escapes line breaks and terminal control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_table(rows: Iterable[Sequence[str]]) -> str:
    """Left-aligns the labels in the first column, and right-aligns the other columns."""
    rows = list(rows)
    label_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(label_width), *map(str.rjust, row[1:], value_widths)])
        for row in rows
    )
