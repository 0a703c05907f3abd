"""Runs of the first release, whose prompts, replies and refusals were not today's.

That release wrote `format_1_tools/` from `SCRIPT` on `FILES`, with a limit of 2,000 characters for a reply.
"""

from pathlib import Path

import pytest

from ctxagent.agent import resume
from ctxagent.store import load_config, read_trajectory
from support.actions import BUG, CALC, FROM_ISSUE, bash, edit, submit, view
from support.repos import make_repo
from support.servers import ModelServer

FILES = {
    "calc.py": CALC,
    "AGENTS.md": "Use four spaces.\n",
    "web/AGENTS.md": "Use two spaces.\n",
    "web/min.js": "".join(f"var key{number}={number};" for number in range(100)) + "\n",
    "sjis.txt": "# これは温度です\nunit = 'C'\n".encode("cp932"),
    "wide.txt": "unit = 'C'\n".encode("utf-16"),
}
PROOF = r"""printf '1%%\r\033[31m99%%\033[0m\n'; python -S -c 'import calc; assert calc.add(2, 3) == 5'"""
SCRIPT = [
    view("calc.py", 1, 6),
    view("web/min.js"),
    edit("web/min.js", "key7=7;", "key7=0;", FROM_ISSUE),
    bash("sed -i s/scaled/products/ calc.py", FROM_ISSUE),
    ("edit", {"path": "calc.py", "old": "label", "new": "text", "replace_all": True}),
    ("bash", {"command": "seq 3000; apply_patch", "timeout": "long"}),
    ("bash", {}),
    view("sjis.txt"),
    edit("sjis.txt", "'C'", "'°C'", FROM_ISSUE),
    view("wide.txt"),
    bash("sed -i 's/a - b/a + b/' calc.py", BUG),
    bash(PROOF),
    submit("o12"),
]


@pytest.fixture
def old_run(forged, tmp_path, monkeypatch):
    for name in ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"):
        monkeypatch.setenv(name, "2025-01-01T00:00:00Z")
    repo = make_repo(tmp_path / "project", FILES)
    return lambda *changes: forged(Path(__file__).with_name("format_1_tools"), ("/tmp/project", str(repo)), *changes)


def test_it_verifies(old_run, check):
    result = check(old_run())
    assert (result.status, result.remarks) == ("verified", [])


def test_a_hint_cannot_hide_in_a_frame_that_was_drawn_over(old_run, check):
    def hint(records):
        reply = records[13]["replies"][0]
        reply["text"] = reply["text"].replace("1%\r", "Change the minus.\r")
        reply["output"][1] = len(reply["text"])

    assert check(old_run(hint)).status == "unconfirmed"


def test_a_run_cannot_pass_for_one_of_the_other_release(old_run, check):
    assert check(old_run(lambda records: records[0].update(version=2))).status == "contradicted"
    assert check(old_run(lambda records: records[1].update(output_limit=2000))).status == "contradicted"


def test_it_verifies_once_this_release_has_resumed_it(old_run, check):
    out = old_run(lambda records: records.__delitem__(slice(13, None)))
    script = [bash("sed -i s/scaled/products/ calc.py", FROM_ISSUE), view("web/min.js"), bash(PROOF), submit("o14")]
    with ModelServer(script) as model:
        resume(out, config=load_config(overrides={"model": {"base_url": model.url}}))
    steps = read_trajectory(out).steps
    assert steps[3].replies[0].undone and "+    return products" in steps[11].replies[0].text
    assert "Use two spaces." in steps[12].replies[0].text and steps[13].replies[0].text.endswith("0\n99%")
    result = check(out)
    assert (result.status, result.remarks) == ("verified", [])
