"""One line of a checklist."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "warning", "failed", "not run"]


@dataclass(frozen=True)
class Check:
    """`detail` gives the evidence for a pass, the cause of a failure, or why the check could not run."""

    name: str
    status: Status
    detail: str = ""

    @classmethod
    def of(cls, name: str, problems: Sequence[str], evidence: str = "") -> "Check":
        return cls(name, "failed", "\n".join(problems)) if problems else cls(name, "passed", evidence)
