"""The time and peak memory of `pairs mine` as the corpus grows, beside parsing the same files and nothing more.

    python benchmarks/mining_speed.py FOLDER_OF_MINI_SWE_AGENT_RUNS [SIZE...]

The corpus is copies of those runs, each with a task id and an issue of its own. Copies are dealt to 128 repositories,
as in SWE-smith, so functions get more crowded as it grows. It is written under TMPDIR, and removed afterwards.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORIES = 128
PARSE = "import json, pathlib, sys\nfor p in pathlib.Path(sys.argv[1]).rglob('*.json'): json.loads(p.read_bytes())"


def grow(corpus: Path, originals: list[Path], start: int, end: int) -> None:
    for number in range(start, end):
        copy, index = divmod(number, len(originals))
        task, data = originals[index].name.removesuffix(".traj.json"), originals[index].read_bytes()
        name = f"owner{copy % REPOSITORIES}__{task.partition('__')[2].rpartition('-')[0]}-{number}"
        data = data.replace(task.encode(), name.encode())
        data = data.replace(b"<pr_description>", f"<pr_description>Report {number}.".encode())
        folder = corpus / str(copy)
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.traj.json").write_bytes(data)


def measure(*command: str | Path) -> tuple[str, bytes]:
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, said[-2000:]
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    return f"{seconds:.0f} s ({cpu:.0f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB", said


def main(folder: str, *sizes: str) -> None:
    originals = sorted(Path(folder).glob("*.traj.json"))
    with tempfile.TemporaryDirectory() as work:
        corpus, made = Path(work, "corpus"), 0
        corpus.mkdir()
        for size in sorted(map(int, sizes or ("6600", "66000"))):
            grow(corpus, originals, made, size)
            made, gigabytes = size, sum(file.stat().st_size for file in corpus.rglob("*.json")) / 1e9
            parsing, _ = measure(sys.executable, "-c", PARSE, corpus)
            command = Path(sys.executable).with_name("ctxagent")
            mining, said = measure(command, "pairs", "mine", corpus, "--out", Path(work, "pairs.jsonl"), "--json")
            result = json.loads(said)
            print(f"{size:,} runs, {gigabytes:.1f} GB, load {os.getloadavg()[0]:.1f}: {result['pairs']:,} pairs")
            print(f"  mining   {mining}\n  parsing  {parsing}")
            print("  left    ", ", ".join(f"{row['filter']} {row['kept']}" for row in result["funnel"]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
