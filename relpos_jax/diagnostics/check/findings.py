"""What a part of the check has found, and the report of all parts."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from relpos_jax.errors import first_line
from relpos_jax.storage import atomic, versioned

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Findings:
    text: str
    """A section of the report, in Markdown."""
    figures: Any
    """The same for results.json."""
    failures: Sequence[str] = ()


class Report:
    """report.md and results.json. They say "unfinished" until the end, should the process die."""

    def __init__(self, folder: Path, parts: Sequence[str]) -> None:
        self.file = epath.Path(folder) / "report.md"
        self._parts: dict[str, Findings | None] = dict.fromkeys(parts)
        self.failures: list[str] = []
        self._write()

    @property
    def waiting(self) -> list[str]:
        return [name for name, findings in self._parts.items() if findings is None]

    def run(self, name: str, check: Callable[[], Findings]) -> Findings:
        try:
            findings = check()
        except Exception as error:  # The other parts may tell why.
            logger.exception("The part %s crashed.", name)
            failure = f"The part {name} crashed. {first_line(error)}"
            findings = Findings(f"## {name.capitalize()}\n\n{failure}", None, [failure])
        self._parts[name] = findings
        self.failures += findings.failures
        self._write()
        return findings

    def _write(self) -> None:
        verdict = "failed" if self.failures else "unfinished" if self.waiting else "passed"
        done = {name: findings for name, findings in self._parts.items() if findings}
        summary = {"verdict": verdict, "failures": self.failures, "unfinished": self.waiting}
        figures = {name: findings.figures for name, findings in done.items()}
        versioned.write(self.file.with_name("results.json"), summary | figures)
        notes = [*self.failures, *(f"The part {name} has not finished." for name in self.waiting)]
        sections = [f"# Check: {verdict}", "\n".join(f"- {note}" for note in notes)]
        sections += [findings.text for findings in done.values()]
        atomic.write(self.file, ("\n\n".join(filter(None, sections)) + "\n").encode())
