"""Near neighbours of real code: some of the standard library's."""

import json
import shutil
import sysconfig
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.question import ask
from ctxagent.training.pairs.audit import audit_pairs
from ctxagent.training.pairs.neighbours.make import KINDS, NeighbourSettings, save_neighbours
from support.command import ctxagent
from support.offline import DATA
from support.repos import write_files

RUNS = DATA.parent / "trajectories/mini-swe-agent-v1"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "library"
    files = {
        "app.ini": "\ufeff[app]\r\nport = 80\r\nworkers = 4\r\n",
        "ignored.ini": "private_value = 1\n",
        ".gitignore": "ignored.ini\n",
        "broken.py": b"def f(:\xff\0",
        "setup.py": f"open({str(folder.parent / 'ran')!r}, 'w')\n",
    }
    write_files(folder, files)
    for name in ("optparse.py", "ftplib.py", "calendar.py"):
        shutil.copy(Path(sysconfig.get_path("stdlib"), name), folder)
    return folder


def make(recipe, out):
    save_neighbours(recipe, out, lambda *_: None)
    return list(read_pairs(str(out)))


def test_short_pairs_of_every_kind_differ_in_one_line_and_hold_no_shortcut(library, tmp_path):
    pairs = make(NeighbourSettings([str(library)], count=60, max_tokens=240), tmp_path / "out.jsonl")
    assert len(pairs) == 60 and {pair.kind for pair in pairs} == set(KINDS)
    for pair in pairs:
        assert max(estimate_tokens(ask(pair, letter).text) for letter in "AB") <= 240
        lines = zip(pair.supporting.split("\n"), pair.near_miss.split("\n"), strict=True)
        assert sum(a != b for a, b in lines) == 1
        assert "private_value" not in pair.supporting and "\r" not in pair.supporting
    audit = audit_pairs(pairs)
    assert audit.passed and len(audit.splits) == 3 and {each.accuracy for each in audit.predictors} == {0.5}
    assert not (library.parent / "ran").exists()


def test_the_seed_alone_fixes_the_pairs_and_padding_reaches_each_length(library, tmp_path):
    recipe = NeighbourSettings([str(library)], kinds=["refactor"], count=12, max_tokens=4000, pad=True, split="train")
    moved = shutil.copytree(library, tmp_path / "elsewhere/library")
    pairs = make(recipe, tmp_path / "a.jsonl")
    assert make(replace(recipe, repos=[str(moved)]), tmp_path / "b.jsonl") == pairs
    assert make(replace(recipe, seed=1), tmp_path / "b.jsonl") != pairs
    for pair, tokens in zip(pairs[::2], [1000, 2000, 4000] * 2, strict=True):
        assert 0.9 * tokens < estimate_tokens(ask(pair, "A").text) <= tokens and pair.split == "train"


def test_bad_input_is_explained_and_overwrites_nothing(library, tmp_path):
    out = write_files(tmp_path, {"notes.txt": "mine"}) / "notes.txt"
    for arguments, code, said in (
        ([library, "--out", out], 2, "something other than pairs"),
        ([tmp_path / "absent", "--out", tmp_path / "new"], 2, "does not exist"),
        ([library, "--out", tmp_path / "new", "--kind", "branch", "--max-tokens", 100], 1, "raise --max-tokens"),
    ):
        done = ctxagent("pairs", "neighbours", *arguments, "--json")
        assert done.returncode == code and said in json.dumps(json.loads(done.stdout))
    assert out.read_text() == "mine" and not (tmp_path / "new").exists()


@pytest.mark.full
@pytest.mark.skipif(not RUNS.is_dir(), reason="the recorded runs are absent")
def test_one_command_rebuilds_the_probe_set(library, tmp_path):
    for name in ("a", "b"):
        ctxagent("pairs", "probe-set", library, "--runs", RUNS, "--count", 40, "--out", tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    pairs = list(read_pairs(str(tmp_path / "a")))
    kinds = Counter(pair.kind for pair in pairs)
    assert (len(pairs), kinds["trajectory"], len(kinds)) == (80, 40, 6)
    assert all(pair.evaluation for pair in pairs) and audit_pairs(pairs).passed
