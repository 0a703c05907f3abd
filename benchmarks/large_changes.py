"""What a large change costs `solve`: CPU time for a rewritten lock file, and memory for many edits of a big file.

    python benchmarks/large_changes.py

The peer for time is `git diff` on the same two files. The peer for memory is the same run with one edit.
"""

import asyncio
import os
import resource
import subprocess
import tempfile
from pathlib import Path

from scripted import CTXAGENT, Script, Server, measured, report

ROUNDS = 3
LINES = 20_000
EDITS = 50
ISSUE = "Every version is out of date."
EVIDENCE = [{"source": "issue", "quote": ISSUE}]
BUMP = "sed -i 's/^version = 1/version = 2/' big.txt"
SUBMIT: Script = [("submit", {"summary": "Done.", "proof": ""})] * 2


def lock_file(lines: int) -> str:
    """Every fourth line is a version, and three in four lines repeat throughout, which is hard on a diff."""
    return "".join(f"[[package]]\nname = p{n}\nversion = 1.{n % 7}\n\n" for n in range(lines // 4))


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


async def solve(work: Path, text: str, script: Script, *, sample_every: float | None = None) -> tuple[float, float]:
    """The CPU seconds and peak megabytes of a whole run. With `warn`, the gate does all its work and undoes nothing."""
    (repo := Path(tempfile.mkdtemp(dir=work))).joinpath("big.txt").write_text(text)
    async with Server(lambda _: script + SUBMIT).running() as server:
        options = ["--base-url", server.url, "--sandbox", "bubblewrap", "--evidence", "warn", "--out", work / "out"]
        unproven_is_fine = ["sh", "-c", '"$@"; [ $? = 1 ]', "sh"]
        before = children_cpu()
        run = await measured([*unproven_is_fine, CTXAGENT, "solve", repo, ISSUE, *options], sample_every=sample_every)
    assert (work / "out/patch.diff").stat().st_size or not script
    return children_cpu() - before, run.peak_mb


async def rewriting(work: Path, lines: int) -> tuple[float, float]:
    """The CPU seconds that the change adds to a run, and those of `git diff`."""
    text = lock_file(lines)
    look: Script = [("bash", {"command": "head -n 400 big.txt"})]
    changed, _ = await solve(work, text, [*look, ("bash", {"command": BUMP, "evidence": EVIDENCE})])
    idle, _ = await solve(work, text, [])
    (work / "old").write_text(text)
    (work / "new").write_text(text.replace("version = 1", "version = 2"))
    before = children_cpu()
    subprocess.run(["git", "diff", "--no-index", "old", "new"], cwd=work, stdout=subprocess.DEVNULL)
    return changed - idle, children_cpu() - before


async def editing(work: Path, edits: int) -> float:
    text = "".join(f"value_{n:05} = compute({n:05}, offset) + 1\n" for n in range(53_000))
    script: Script = []
    for n in range(0, 1000 * edits, 1000):
        change = {"old": f"value_{n:05}", "new": f"total_{n:05}"}
        evidence = [{"source": f"o{len(script) + 1}", "quote": change["old"]}]
        script.append(("view", {"path": "big.txt", "start": n + 1, "end": n + 20}))
        script.append(("edit", {"path": "big.txt", **change, "evidence": evidence}))
    return (await solve(work, text, script, sample_every=0.05))[1]


async def main(work: Path) -> None:
    os.environ["CTXAGENT_HOME"] = str(work / "state")
    small = [await rewriting(work, LINES) for _ in range(ROUNDS)]
    large = [await rewriting(work, 10 * LINES) for _ in range(ROUNDS)]
    report(f"A quarter of {LINES:,} lines, against git", "s", small)
    report(f"A quarter of {10 * LINES:,} lines, against git", "s", large)
    report("Ten times the size, against the first", "s", [(a[0], b[0]) for a, b in zip(large, small, strict=True)])
    memory = [(await editing(work, EDITS), await editing(work, 1)) for _ in range(ROUNDS)]
    report(f"{EDITS} edits of a 2 MB file, against one", "MB", memory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
