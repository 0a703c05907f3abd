"""Nights with the `cpu` preset on a repository that the policy never saw, until one is promoted.

python benchmarks/nights.py farm|harbour FOLDER --model build/warm-start [more options of `ctxagent nightly`]

`make starter` builds that warm start. The state folder is FOLDER/home. Run the command again to resume.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from scripted import CTXAGENT

from ctxagent.store.night import read_ledger

MOST_NIGHTS = 5


def write_repository(folder: Path, functions: Path) -> None:
    """One module and one test for each line of `functions`."""
    folder.mkdir(parents=True, exist_ok=True)
    for line in functions.read_text().splitlines()[1:]:
        name, parameters, result, calls = line.split(" | ")
        source = f"def {name}({parameters}):\n    return {result}\n"
        names: dict[str, object] = {}
        exec(source, names)
        checks = [f"    assert {name}({call}) == {eval(f'{name}({call})', names)!r}\n" for call in calls.split("; ")]
        (folder / f"{name}.py").write_text(source)
        (folder / f"test_{name}.py").write_text(f"from {name} import {name}\n\n\ndef test_{name}():\n{''.join(checks)}")


def main(name: str, folder: Path, options: list[str]) -> None:
    os.environ["CTXAGENT_HOME"] = str(folder / "home")
    write_repository(folder / name, Path(__file__).with_name(f"{name}.txt"))
    while "promoted" not in (decisions := [night.decision for night in read_ledger() if night.ended_at]):
        if len(decisions) >= MOST_NIGHTS:
            sys.exit(f"None of {len(decisions)} nights was promoted.")
        subprocess.run([CTXAGENT, "nightly", "--repo", folder / name, "--preset", "cpu", *options], check=True)
    print(f"Night {decisions.index('promoted') + 1} was promoted.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", choices=("farm", "harbour"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    main(given.repository, given.folder.resolve(), given.options)
