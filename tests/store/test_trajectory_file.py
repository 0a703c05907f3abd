import json
from pathlib import Path

import pytest

from ctxagent.store import InputError, read_trajectory
from ctxagent.store.trajectory import Fold
from ctxagent.store.trajectory_file import TrajectoryWriter

# Written by the first release. It must open, whole, in every later one.
FORMAT_1 = Path(__file__).with_name("trajectory-v1.jsonl")


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_format_1_opens_whole():
    trajectory = read_trajectory(FORMAT_1)
    records = [record.model_dump() for record in (trajectory.start, *trajectory.events, trajectory.end)]
    assert contains(records, [json.loads(line) for line in FORMAT_1.read_text().splitlines()])
    assert {record["type"] for record in records} == {"start", "briefing", "step", "fold", "end"}


def test_a_file_saved_again_on_windows_reads_the_same(tmp_path):
    (tmp_path / "t").write_bytes(b"\xef\xbb\xbf" + FORMAT_1.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_trajectory(tmp_path / "t") == read_trajectory(FORMAT_1)


@pytest.mark.parametrize(("cut", "has_end"), [(1, True), (20, False)])
def test_a_last_line_cut_short_loses_that_line_at_most(tmp_path, cut, has_end):
    (tmp_path / "t").write_bytes(FORMAT_1.read_bytes()[:-cut])
    assert (read_trajectory(tmp_path / "t").end is not None) == has_end
    TrajectoryWriter(tmp_path / "t", []).append(fold := Fold(folded=["o1"], dropped=[]))
    assert read_trajectory(tmp_path / "t").events == [*read_trajectory(FORMAT_1).events, fold]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "does not begin"), ('{"type": "start", "version": 4}\n', "Upgrade"), ("\n[1]\n", "line 2")],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "t").write_text(content)
    with pytest.raises(InputError, match=message):
        read_trajectory(tmp_path / "t")
