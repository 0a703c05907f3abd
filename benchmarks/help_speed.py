"""The time of `ctxagent --help` and its like, beside the time that importing Typer and Rich takes.

    python benchmarks/help_speed.py [ROUNDS]

There are two floors: the bare `import typer, rich`, and the import of all that Typer needs to print help with Rich.
Times are CPU seconds of a whole process, so that other work on the machine disturbs them less.
"""

import resource
import subprocess
import sys

from scripted import CTXAGENT, report

FLOORS = {"bare import": "import typer, rich", "help's imports": "import typer, rich, typer.rich_utils"}
COMMANDS = ["--help", "pairs --help", "--version", "solve --help"]


def cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(rounds: int) -> None:
    processes = {name: [sys.executable, "-c", code] for name, code in FLOORS.items()}
    processes |= {command: [str(CTXAGENT), *command.split()] for command in COMMANDS}
    # The first round only warms the caches.
    _, *timed = ({name: cpu_seconds(words) for name, words in processes.items()} for _ in range(rounds + 1))
    for command in COMMANDS:
        for floor in FLOORS:
            report(f"{command} beside {floor}", "s", [(times[command], times[floor]) for times in timed])


if __name__ == "__main__":
    measure(int(sys.argv[1]) if sys.argv[1:] else 20)
