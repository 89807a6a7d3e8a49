"""The committed results: a JSON file for each processor, in docs/results.

A result is one case's speed-up with one ISA. One without a `case` holds only the `speed_up` range
that was noted for its workload, and gives way once every case of that workload is measured.
"""

import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/results"
Result = dict[str, Any]


@dataclass
class Processor:
    name: str
    isa: str  # the best that it runs
    software: str
    results: list[Result] = field(default_factory=list)

    def span(self, workload: str, isa: str) -> tuple[float, float] | None:
        """The lowest and highest speed-up."""
        ratios = [
            ratio
            for result in self.results
            if (result["workload"], result["isa"]) == (workload, isa)
            for ratio in ([result["speed_up"]] if "case" in result else result["speed_up"])
        ]
        return (min(ratios), max(ratios)) if ratios else None

    def merge(self, measured: Sequence[Result], workload_of: Mapping[str, str]) -> None:
        """`workload_of` has all the suite's cases, in order. Results of any other are dropped."""
        ranges = [result for result in self.results if "case" not in result]
        cases = {
            (result["case"], result["isa"]): result | {"workload": workload_of[result["case"]]}
            for result in [*self.results, *measured]
            if result.get("case") in workload_of
        }

        def is_superseded(noted: Result) -> bool:
            own = [case for case, workload in workload_of.items() if workload == noted["workload"]]
            return bool(own) and all((case, noted["isa"]) in cases for case in own)

        order = list(workload_of.values())
        self.results = sorted(
            [*cases.values(), *(noted for noted in ranges if not is_superseded(noted))],
            key=lambda result: [*order, result["workload"]].index(result["workload"]),
        )

    def save(self, folder: Path) -> None:
        """With a line for each result, so that a diff shows what was measured again."""
        head = json.dumps({"name": self.name, "isa": self.isa, "software": self.software})
        lines = ",\n".join(map(json.dumps, self.results))
        path = folder / f"{re.sub(r'[^a-z0-9]+', '-', self.name.lower())}.json"
        path.write_text(f'{head[:-1]}, "results": [\n{lines}\n]}}\n')


def load(folder: Path) -> list[Processor]:
    """The most fully measured first."""
    processors = [Processor(**json.loads(path.read_text())) for path in folder.glob("*.json")]
    return sorted(processors, key=lambda processor: (-len(processor.results), processor.name))


def measured_commit() -> str:
    """The last commit that changed the library, with a plus sign if it has been edited since."""

    def git(*command: str) -> str:
        paths = "--", "pyembed", "setup.py"
        return subprocess.check_output(["git", *command, *paths], cwd=ROOT, text=True).strip()

    return git("log", "-1", "--format=%h") + "+" * bool(git("status", "--porcelain"))
