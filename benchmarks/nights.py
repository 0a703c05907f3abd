"""Three nights of the starter policy on a repository that it never saw. Run it again to resume.

python benchmarks/nights.py FOLDER [more options of `ctxagent nightly`]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

NIGHTS = 3
# The `cpu` preset, cut down to minutes a night.
SMALLER = {
    "nightly.tasks": 8,
    "nightly.attempts": 3,
    "gate.tasks": 24,
    "gate.attempts": 1,
    "gate.max_steps": 2,
    "gate.general_tasks": 6,
    "gate.probe_pairs": 4,
    "train.steps": 4,
}


def write_repository(folder: Path) -> None:
    """One module and one test for each line of `farm.txt`."""
    folder.mkdir(parents=True, exist_ok=True)
    for line in Path(__file__).with_name("farm.txt").read_text().splitlines()[1:]:
        name, parameters, result, calls = line.split(" | ")
        source = f"def {name}({parameters}):\n    return {result}\n"
        names: dict[str, object] = {}
        exec(source, names)
        checks = [f"    assert {name}({call}) == {eval(f'{name}({call})', names)!r}\n" for call in calls.split("; ")]
        (folder / f"{name}.py").write_text(source)
        (folder / f"test_{name}.py").write_text(f"from {name} import {name}\n\n\ndef test_{name}():\n{''.join(checks)}")


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    write_repository(folder / "farm")
    command = [str(Path(sys.executable).with_name("ctxagent")), "nightly", "--repo", str(folder / "farm")]
    command += ["--preset", "cpu", *(f"--set={key}={value}" for key, value in SMALLER.items()), *sys.argv[2:]]
    for number in range(1, NIGHTS + 1):
        entry = folder / "home" / "nightly" / "ledger" / f"{number:05}.json"
        if not (entry.exists() and json.loads(entry.read_text())["ended_at"]):
            subprocess.run(command, env=os.environ | {"CTXAGENT_HOME": str(folder / "home")}, check=True)


if __name__ == "__main__":
    main()
