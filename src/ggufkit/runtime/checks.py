"""One line of a checklist."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "warning", "failed", "not run"]


@dataclass(frozen=True)
class Check:
    """`detail` gives the evidence for a pass, the cause of a failure, or why the check could not run."""

    name: str
    status: Status
    detail: str = ""
