"""The gate's rules, through the whole loop in a real sandbox."""

import io

import pytest
from PIL import Image

from support.actions import BUG, CALC, FROM_ISSUE, bash, cite, edit, fix, view, write
from support.repos import write_files

SED = "sed -i 's/a - b/a + b/' calc.py"
SECOND = ("calc.py", "value * factor", "factor * value")

REFUSED = {
    "an edit that cites nothing": ("no_evidence", [view(), fix([])]),
    "sed that cites nothing": ("no_evidence", [view(), bash(SED)]),
    "a script that cites nothing": ("no_evidence", [view(), bash("python -c \"open('calc.py', 'a').write('x')\"")]),
    "a deletion": ("no_evidence", [view(), bash("rm calc.py")]),
    "a rename": ("no_evidence", [view(), bash("git mv calc.py sums.py")]),
    "a new mode": ("no_evidence", [view(), bash("chmod +x calc.py")]),
    "a committed change": ("no_evidence", [view(), bash(f"{SED}; git commit -qam fix")]),
    "a file created by edit": ("no_evidence", [edit("new.py", "", "x = 1\n")]),
    "a change by a command that fails": ("no_evidence", [view(), bash(f"{SED}; false")]),
    "an id that does not exist": ("unknown_source", [view(), fix(cite("o9", "return a - b"))]),
    "the call's own id": ("unknown_source", [view(), fix(cite("o2", "return a - b"))]),
    "a reply of the same turn": ("unknown_source", [[view(), fix()]]),
    "an invented quote": ("quote_not_found", [view(), fix(cite("o1", "return a * b"))]),
    "one false quote beside a true one": ("quote_not_found", [view(), fix(BUG + cite("o1", "return nothing"))]),
    "a quote from another source": ("quote_not_found", [view(), fix(cite("issue", "return a - b"))]),
    "a line outside the viewed range": ("quote_not_found", [view(start=1, end=3), fix(cite("o1", "return scaled"))]),
    "a short fragment": ("quote_not_found", [view(), fix(cite("o1", "a - b"))]),
    "an empty quote": ("quote_not_found", [view(), fix(cite("o1", " "))]),
    "lines that are not adjacent": ("quote_not_found", [view(), fix(cite("o1", "def add(a, b):\nreturn scaled"))]),
    "other spacing inside a line": ("quote_not_found", [view(), fix(cite("o1", "return a  -  b"))]),
    "output that was left out": (
        "quote_not_found",
        [bash("seq 10000000 10090000"), view(), fix(cite("o1", "10050000"))],
    ),
    "a region of text": ("quote_not_found", [view(), fix([{"source": "o1", "region": [0, 0, 1, 1]}])]),
    "an echo": ("self_made", [view(), bash("echo the bug is   in add"), fix(cite("o2", "the bug is in add"))]),
    "part of an echo": ("self_made", [view(), bash('echo "add is broken $RANDOM"'), fix(cite("o2", "add is broken"))]),
    "an echo of a true line": ("self_made", [view(), bash("echo 'return a - b'"), fix(cite("o2", "return a - b"))]),
    "an exit code": ("self_made", [view(), bash("echo add is bad"), fix(cite("o2", "exit code 0\nadd is bad"))]),
    "printf": ("self_made", [view(), bash(r"printf 'one\nadd is broken\n'"), fix(cite("o2", "add is broken"))]),
    "a printed literal": (
        "self_made",
        [view(), bash("python -c \"print('add is bad')\""), fix(cite("o2", "add is bad"))],
    ),
    "a cat of its own file": (
        "self_made",
        [view(), write("notes", "add should sum"), bash("cat -n notes"), fix(cite("o3", "add should sum"))],
    ),
    "a view of its own file": (
        "self_made",
        [view(), write("/tmp/n", "add should sum"), view("/tmp/n"), fix(cite("o3", "add should sum"))],
    ),
    "a file never shown": ("unseen_target", [fix(FROM_ISSUE)]),
    "sed on a file never shown": ("unseen_target", [bash(SED, FROM_ISSUE)]),
    "a line outside what was shown": ("unseen_target", [view(start=5, end=12), fix(FROM_ISSUE)]),
    "the same line from another file": (
        "unseen_target",
        [bash("cp calc.py /tmp/c"), bash("cat /tmp/c"), fix(FROM_ISSUE)],
    ),
    "output that names no path": ("unseen_target", [bash("grep -rh 'a - b' . --exclude-dir=.git"), fix(FROM_ISSUE)]),
    "an insertion between unseen lines": (
        "unseen_target",
        [view(start=1, end=2), bash("sed -i '6a\\    pass' calc.py", BUG)],
    ),
    "an append to an unseen end": ("unseen_target", [view(start=1, end=2), bash("echo 'x = 1' >> calc.py", BUG)]),
    "a replacement that also hits unseen lines": (
        "unseen_target",
        [view(start=1, end=2), bash("sed -i s/return/yield/ calc.py", BUG)],
    ),
    "deleting a half-seen file": ("unseen_target", [view(start=1, end=2), bash("rm calc.py", BUG)]),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_and_undone(run, case):
    code, script = REFUSED[case]
    solved = run(*script, bash("cat calc.py; ls; test ! -x calc.py"))
    *_, refused, look = (reply for reply in solved.replies.values() if reply.tool != "submit")
    assert solved.result.refusals == [code]
    assert refused.text.startswith(f"[{refused.id}] Refused ({code})")
    assert look.exit_code == 0 and CALC in look.text and "sums.py" not in look.text and "new.py" not in look.text
    assert (solved.result.status, solved.patch) == ("no_patch", "")


FAILING = "python -c 'from calc import add; assert add(2, 3) == 5, f\"got {add(2, 3)} from add\"'"

ACCEPTED = {
    "sed with evidence": [view(), bash(SED, BUG)],
    "the issue": [view(), fix(FROM_ISSUE)],
    "other indentation": [view(), fix(cite("o1", "\t\treturn a - b  "))],
    "a quote with its line number": [view(), fix(cite("o1", "2\t    return a - b"))],
    "a number that the output lacks": [bash("cat calc.py"), fix(cite("o1", "2:    return a - b"))],
    "several lines without their numbers": [view(), fix(cite("o1", "add(a, b):\n  return a - b\n\ndef scale("))],
    "a short whole line": [view(), bash("python -c 'import calc; print(calc.add(2, 3))'"), fix(cite("o2", "-1"))],
    "a computed value": [
        view(),
        bash("python -c 'import calc; print(\"the sum is\", calc.add(2, 3))'"),
        fix(cite("o2", "the sum is -1")),
    ],
    "a raised error": [view(), bash(FAILING), fix(cite("o2", "AssertionError: got -1 from add"))],
    "a raised literal": [
        view(),
        bash("python -c 'raise ValueError(\"add is wrong\")'"),
        fix(cite("o2", "add is wrong")),
    ],
    "a grep for the very line": [bash("grep 'return a - b' calc.py"), fix()],
    "a line that an echo also held": [bash("echo 'return a - b'; cat calc.py"), fix()],
    "grep -rn": [bash("grep -rn 'a - b' ."), fix()],
    "grep -r with context": [bash("grep -r -A1 'def add' /testbed --include '*.py'"), fix()],
    "nl through sed": [bash("nl -ba calc.py | sed -n 1,3p"), fix()],
    "two line numbers": [bash("nl -ba calc.py | grep -n -A1 'def add'"), fix()],
    "a glob": [bash("cat *.py"), fix()],
    "another folder": [bash("cd /tmp && cat ../testbed/calc.py"), fix()],
    "a traceback": [bash("python -c 'import calc; calc.add(1, None)'"), fix()],
    "evidence as a JSON string": [
        view(),
        ("bash", {"command": SED, "evidence": '[{"source": "[o1]", "quote": "return a - b"}]'}),
    ],
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(run, case):
    solved = run(*ACCEPTED[case], agent={"max_steps": len(ACCEPTED[case])})
    assert solved.result.refusals == []
    assert "+    return a + b" in solved.patch


AFTER_THE_FIX = {
    "a changed line": ("stale", [edit(*SECOND, BUG)]),
    "a quote that spans a changed line": ("stale", [edit(*SECOND, cite("o1", "def add(a, b):\nreturn a - b"))]),
    "its own new line": ("self_made", [view(), edit(*SECOND, cite("o3", "return a + b"))]),
    "a refusal": ("self_made", [edit(*SECOND), edit(*SECOND, cite("o3", "changes calc.py and cites nothing"))]),
    "its own line together with another": ("no_evidence", [bash("sed -i 's/return /return  /' calc.py")]),
    "a line that only moved down": (
        None,
        [bash("sed -i '1i import os' calc.py", FROM_ISSUE), edit(*SECOND, cite("o1", "return scaled"))],
    ),
    "a quote that holds again": (None, [bash("git checkout calc.py"), fix()]),
    "its line joined to the next": (
        "no_evidence",
        [edit(*SECOND, FROM_ISSUE), edit("calc.py", "factor * value for value in values]\n", "1]  # ")],
    ),
    "git stash and pop": (None, [bash("git stash"), bash("git stash pop")]),
    "a backup put back": (None, [bash("cp calc.py calc.bak; git checkout calc.py"), bash("mv calc.bak calc.py")]),
    "a typo in its fix": (None, [edit("calc.py", "a + b", "b + a")]),
    "a typo, citing the stale line": (None, [edit("calc.py", "a + b", "b + a", BUG)]),
    "its line grown into two": (None, [edit("calc.py", "    return a + b", "    a += 0\n    return a + b")]),
    "removing a debug print": (
        None,
        [bash("sed -i '5a\\    print(1)' calc.py", FROM_ISSUE), bash("sed -i /print/d calc.py")],
    ),
    "undoing one change of two": (
        None,
        [edit(*SECOND, FROM_ISSUE), bash("sed -i 's/factor \\* value/value * factor/' calc.py")],
    ),
    "ignored files": (None, [bash("mkdir build; echo x > build/x; echo y > run.log; python -m compileall -q .")]),
    "a rename with evidence": (None, [bash("git mv .gitignore ignore.txt", FROM_ISSUE)]),
    "false evidence on a call that changes nothing": (None, [bash("ls", cite("o9", "nothing at all"))]),
}


@pytest.mark.parametrize("case", AFTER_THE_FIX)
def test_after_the_fix(run, case):
    code, script = AFTER_THE_FIX[case]
    solved = run(view(), fix(), *script, agent={"max_steps": 2 + len(script)})
    assert solved.result.refusals[-1:] == ([code] if code else [])
    assert not any("Error" in reply.text or reply.exit_code for reply in solved.replies.values())
    assert "-    return a - b" in solved.patch


def test_a_refused_state_is_not_one_to_return_to(run):
    assert run(view(), bash(SED), bash(SED)).result.refusals == ["no_evidence"] * 2


def test_a_line_put_back_is_the_projects_own_again(run):
    there, back = edit(*SECOND, FROM_ISSUE), edit("calc.py", "factor * value", "value * factor")
    again = edit("calc.py", "value * factor", "value / factor")
    assert run(view(), fix(), there, back, again, agent={"max_steps": 5}).result.refusals == ["no_evidence"]


@pytest.mark.parametrize(
    "look", [view("twice.py", 1, 2), bash("head -n 2 twice.py"), bash("grep -n -m1 None twice.py")]
)
def test_seeing_one_of_two_equal_lines_is_not_seeing_the_other(run, repo, look):
    write_files(repo, {"twice.py": "def first():\n    return None\n\n\ndef second():\n    return None\n"})
    second, first = (bash(f"sed -i '{line}s/None/0/' twice.py", FROM_ISSUE) for line in (6, 2))
    solved = run(look, second, first, agent={"max_steps": 3})
    assert solved.result.refusals == ["unseen_target"]
    assert "twice.py at line 6" in solved.replies["o2"].text


def test_a_refusal_offers_the_nearest_real_text(run):
    solved = run(view(), fix(cite("o1", "return a minus b")), fix(cite("issue", "return a - b")))
    assert "2\t    return a - b" in solved.replies["o2"].text
    assert "That text is in o1" in solved.replies["o3"].text


def test_reworked_lines_keep_their_first_citation(run):
    solved = run(view(), fix(), edit("calc.py", "a + b", "b + a"), edit(*SECOND, FROM_ISSUE))
    assert [(e.line, e.reply, e.citations[0].source) for e in solved.result.evidence] == [
        (2, "o2", "o1"),
        (6, "o4", "issue"),
    ]


def test_a_region_must_lie_in_the_image_that_was_shown(run, repo):
    png = io.BytesIO()
    Image.new("RGB", (40, 30)).save(png, "png")
    write_files(repo, {"plot.png": png.getvalue()})
    outside, inside = ([{"source": "o2", "region": region}] for region in ([0, 0, 41, 30], [5, 5, 40, 30]))
    solved = run(view(), view("plot.png"), fix(outside), fix(inside), agent={"max_steps": 4})
    assert solved.result.refusals == ["quote_not_found"]
    assert "a + b" in solved.patch


def test_warn_records_and_undoes_nothing(run):
    solved = run(bash(SED), agent={"evidence": "warn", "max_steps": 1})
    assert solved.result.refusals == ["no_evidence"]
    assert [finding.code for finding in solved.replies["o1"].findings] == ["no_evidence", "unseen_target"]
    assert "a + b" in solved.patch


def test_off_checks_nothing_and_never_speaks_of_evidence(run):
    solved = run(bash(SED), write("new.py", "x = 1"), agent={"evidence": "off"})
    assert (solved.result.refusals, solved.result.status) == ([], "unproven")
    assert solved.patched_files == ["calc.py", "new.py"]
    assert "evidence" not in str(solved.server.completions[0])
