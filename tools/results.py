"""The committed results: a JSON file for each processor, in docs/results, from a single run."""

import json
import re
import statistics
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/results"
Result = dict[str, Any]  # of one case; without a peer, it has no speed_up


@dataclass
class Processor:
    name: str
    isa: str
    software: str
    commit: str
    cases_in_suite: int
    results: list[Result] = field(default_factory=list)

    def workloads(self) -> dict[str, list[Result]]:
        titles = dict.fromkeys(result["workload"] for result in self.results)
        return {title: [r for r in self.results if r["workload"] == title] for title in titles}

    def save(self, folder: Path) -> None:
        """With a line for each result, so that a diff shows what has changed."""
        head = json.dumps({key: value for key, value in asdict(self).items() if key != "results"})
        lines = ",\n".join(map(json.dumps, self.results))
        path = folder / f"{re.sub(r'[^a-z0-9]+', '-', self.name.lower())}.json"
        path.write_text(f'{head[:-1]}, "results": [\n{lines}\n]}}\n')


def load(folder: Path) -> list[Processor]:
    """The one with the most workloads first."""
    processors = [Processor(**json.loads(path.read_text())) for path in folder.glob("*.json")]
    return sorted(processors, key=lambda processor: (-len(processor.workloads()), processor.name))


def urgency(workload_of: Mapping[str, str], speed_ups: Mapping[str, float]) -> dict[str, int]:
    """For each case, the pass in which to measure it, so that a short run hides no known loss.

    Pass 0 has the case of each workload with the worst of the earlier `speed_ups`, and pass 1 that
    with the best. Later passes work inwards, to the cases that have none.
    """
    passes = {}
    for workload in set(workload_of.values()):
        cases = [case for case, own in workload_of.items() if own == workload]
        middle = statistics.median([speed_ups[case] for case in cases if case in speed_ups] or [1])
        ranked = sorted(
            cases, key=lambda case: (speed_ups.get(case, middle), case not in speed_ups)
        )
        for place, case in enumerate(ranked):
            passes[case] = min(2 * place, 2 * (len(cases) - place) - 1)
    return passes


def measured_commit() -> str:
    """The last commit that changed the library, with a plus sign if it has been edited since."""

    def git(*command: str) -> str:
        paths = "--", "pyembed", "setup.py"
        return subprocess.check_output(["git", *command, *paths], cwd=ROOT, text=True).strip()

    return git("log", "-1", "--format=%h") + "+" * bool(git("status", "--porcelain"))
