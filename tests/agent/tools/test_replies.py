"""What the tools answer, in a real sandbox. Each run is verified too, since a replay must give the same words."""

import asyncio
import re

import pytest

from ctxagent.agent.verify.verify import Reviewer, verify
from ctxagent.store import load_config
from support.actions import BUG, FROM_ISSUE, bash, cite, edit, fix, view
from support.repos import git, write_files


def doubts(solved):
    """What `verify` holds against a run, other than that it has no proof."""
    result = asyncio.run(verify(solved.result.out, Reviewer(config=load_config())))
    return [remark for remark in result.remarks if remark.kind not in ("unsupported", "varies")]


def test_coloured_output_is_quoted_as_it_reads_and_an_echo_stays_the_models_own(run):
    coloured = r"""python -S -c 'import calc; print("1%\r99%\r\033[31mgot\033[0m", calc.add(2, 3), "from add")'"""
    echo = bash(r"printf 'add is \033[1mbroken\033[0m\n'")
    solved = run(view(), bash(coloured), echo, fix(cite("o3", "add is broken")), fix(cite("o2", "got -1 from add")))
    assert solved.replies["o2"].text == "[o2] exit code 0\ngot -1 from add"
    assert solved.result.refusals[0] == "self_made" and "a + b" in solved.patch


def test_a_cut_reply_says_how_to_read_the_rest_and_that_counts_as_seen(run, repo):
    write_files(repo, {"rows.txt": "".join(f"row number {number}\n" for number in range(1, 301))})

    def as_told(request):
        return bash(re.search(r"read on with `(.*)`", request["messages"][-1]["content"])[1])

    change = edit("rows.txt", "number 80\n", "number eighty\n", FROM_ISSUE)
    script = [bash("cat rows.txt"), as_told, change, bash("seq -s, 3000"), as_told]
    solved = run(*script, agent={"max_output_chars": 2000, "max_steps": 5})
    first, rest = solved.replies["o1"], solved.replies["o2"]
    start, stop = map(int, re.search(r"lacks lines (\d+)-(\d+) of 300", first.text).groups())
    assert f"number {start - 1}\n[... " in first.text and f" ...]\nrow number {stop + 1}\n" in first.text
    assert rest.text.startswith(f"[o2] exit code 0\nrow number {start}\n") and "left out" not in rest.text
    line = solved.replies["o4"].text.split("\n")[1] + solved.replies["o5"].text.split("\n")[1]
    assert len(line) > 2900 and ",".join(map(str, range(1, 3001))).startswith(line)
    assert (solved.result.refusals, solved.result.left_out, solved.patched_files) == ([], [], ["rows.txt"])
    assert not doubts(solved)


def test_a_change_by_bash_is_answered_with_a_diff_that_is_no_evidence(run):
    again = edit("calc.py", "value * factor", "factor * value", cite("o2", "return a + b"))
    solved = run(view(), bash("sed -i 's/a - b/a + b/' calc.py", BUG), again, bash("seq 500 >> calc.py", FROM_ISSUE))
    assert solved.replies["o2"].text.endswith(
        "Changed: calc.py\n\n@@ calc.py:2 @@\n-    return a - b\n+    return a + b"
    )
    assert solved.result.refusals[0] == "self_made"
    assert len(solved.replies["o4"].text) < 400 and "The diff goes on" in solved.replies["o4"].text


def test_replace_all_and_an_edit_far_inside_a_long_line(run, repo):
    write_files(repo, {"min.js": "".join(f"var key{number}={number};" for number in range(2500))})
    deep = edit("min.js", "key2000=2000", "key2000=0", FROM_ISSUE)

    def as_told(request):
        column = re.search(r"start=1, column=(\d+)", request["messages"][-1]["content"])[1]
        return "view", {"path": "min.js", "start": 1, "column": int(column)}

    rename = edit("calc.py", "scaled", "products", FROM_ISSUE)
    everywhere = "edit", rename[1] | {"replace_all": True}
    solved = run(view("min.js"), deep, as_told, deep, view("calc.py", 6, 6), rename, everywhere, agent={"max_steps": 7})
    assert solved.result.refusals == ["unseen_target"] and "var key2000=0;" in solved.replies["o4"].shown_output
    assert "set `replace_all`" in solved.replies["o6"].text and "in 2 places" in solved.replies["o7"].text
    assert "+    return products" in solved.patch and not doubts(solved)


def test_replace_all_needs_evidence_even_if_its_first_match_is_the_models_own(run):
    growing = "edit", {"path": "calc.py", "old": "\n\n\n", "new": "\nleak()\n\n\n", "replace_all": True}
    own = edit("calc.py", "a - b\n", "a + b\n\n\n    pass\n", BUG)
    assert run(view(), own, growing).result.refusals[:1] == ["no_evidence"]


def test_a_command_can_ask_for_more_time_up_to_the_limit(run):
    script = [("bash", {"command": "sleep 0.6; echo done", "timeout": 120_000}), bash("sleep 5")]
    solved = run(*script, agent={"command_timeout": 0.3, "max_command_timeout": 20})
    assert (solved.replies["o1"].text, solved.replies["o1"].timeout) == ("[o1] exit code 0\ndone", 120_000)
    assert "limit of 0.3 s" in solved.replies["o2"].text and "up to 20 s with `timeout`" in solved.replies["o2"].text
    capped = run(
        ("bash", {"command": "sleep 5", "timeout": 99}), agent={"command_timeout": 0.1, "max_command_timeout": 0.2}
    )
    assert "limit of 0.2 s" in capped.replies["o1"].text and "ask for" not in capped.replies["o1"].text


@pytest.mark.parametrize(("tools", "advice"), [("all", "Call the `edit` tool"), ("bash", "Use `git apply`")])
def test_apply_patch_is_pointed_elsewhere(run, tools, advice):
    solved = run(bash("apply_patch <<'EOF'\n*** Begin Patch\n*** End Patch\nEOF"), agent={"tools": tools})
    assert advice in solved.replies["o1"].text and "not found" not in solved.replies["o1"].text


def test_no_tool_corrupts_a_file_that_is_not_utf_8(run, repo):
    text = "# これは温度です\nunit = 'C'  # 単位\n"
    files = {"sjis.txt": text.encode("cp932"), "wide.txt": text.encode("utf-16")}
    write_files(repo, files)
    script = [edit("wide.txt", "'C'", "'°C'", FROM_ISSUE), view("sjis.txt"), view("wide.txt")]
    script += [bash("LC_ALL=C sed -i 's/C/°C/' sjis.txt", FROM_ISSUE), bash("echo end >> wide.txt", FROM_ISSUE)]
    script += [
        edit(path, "'C'", "'°C'", cite(source, "# これは温度です"))
        for path, source in zip(files, ("o2", "o3"), strict=True)
    ]
    solved = run(*script, agent={"max_steps": len(script)})
    assert solved.result.refusals == ["unseen_target"]
    assert all("is not UTF-8" in solved.replies[name].text for name in ("o4", "o5")) and not doubts(solved)
    git(repo, "apply", stdin=solved.result.patch)
    assert (repo / "sjis.txt").read_text("cp932") == (repo / "wide.txt").read_text("utf-16") == text.replace("C", "°C")


def test_a_quote_that_differs_by_a_no_break_space_is_told_so(run, repo):
    write_files(repo, {"note.txt": "add is off by\u00a06\n"})
    solved = run(view(), view("note.txt"), fix(cite("o2", "add is off by 6")))
    assert "U+00A0 NO-BREAK SPACE" in solved.replies["o3"].text
