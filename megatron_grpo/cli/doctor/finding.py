"""One line of `doctor`'s report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAULT"]
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.level:6}{self.text}" + (f"\n      fix: {self.fix}" if self.fix else "")
