"""The page of one run."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.common.diffs import read_hunks
from ctxagent.sandbox.line_diff import hunks
from ctxagent.store import InputError
from ctxagent.store.trajectory import FileChange, Reply, Splice
from ctxagent.viewer.highlighting import hunk_lines, marked_lines, side_by_side
from ctxagent.viewer.loading.catalogue import single_run
from ctxagent.viewer.loading.edits import edits_so_far
from ctxagent.viewer.records import Evidence
from support.actions import CHECK, FROM_ISSUE, bash, cite, edit, fix, submit, view
from support.best_of import STRONG, attempt, by_attempt
from support.command import ctxagent
from support.logs import mini_log, save_logs
from support.pages import download_in, first_screen, inside, report_of
from support.stored_runs import PATCH, store_run


def test_a_report_shows_the_patch_then_the_proof_the_refusals_and_the_timeline(run, tmp_path):
    relabel = edit("calc.py", "total of", "sum of", cite("o1", '11  label = f"total of {total}"\n12  return label'))
    solved = run(view(), fix(cite("o1", "return b - a")), fix(FROM_ISSUE), relabel, bash(CHECK), submit("o5"))
    done = ctxagent("report", solved.result.out, "--out", tmp_path / "new/page.html", "--json")
    assert json.loads(done.stdout) == {"out": str(tmp_path / "new/page.html")}
    page = (tmp_path / "new/page.html").read_text()
    places = [page.index(f'<section id="{name}">') for name in ("patch", "proof", "refusals", "timeline")]
    assert places == sorted(places)
    assert inside("mark", page) == ["returns -1 where 5 is expected", 'label = f"total of {total}"', "return label"]
    assert "AssertionError" in page[places[1] : places[2]] and "quote_not_found" in page[places[2] : places[3]]
    assert [hunk.calls for hunk in single_run(str(solved.result.out)).hunks] == [["o3"], ["o4"]]
    assert " src=" not in page and 'href="http' not in page and 'href="/' not in page
    assert single_run("last").path == str(solved.result.out)


def test_a_best_of_run_shows_each_attempt(run):
    script = by_attempt(attempt("5"), attempt("a + b", STRONG))
    solved = run(*[next(script)] * 8, agent={"best_of": 2}, model={"seed": 0}, judge={"name": "none"})
    attempts = report_of(solved.result.out).partition('<section id="attempts">')[2]
    first, second = attempts.split("<details")[1:]
    assert "passes 1 of 2 proofs" in first and ">chosen<" not in first and "5" in inside("em", first)
    assert "passes 2 of 2 proofs" in second and ">chosen<" in second


def test_the_record_of_a_best_of_run_is_redacted_when_it_is_loaded(tmp_path):
    secret = "correct-horse-" + "battery-staple"
    (store_run(tmp_path) / "best-of.json").write_text(json.dumps({"size": 2, "reason": f"It printed {secret}."}))
    reason = single_run(str(tmp_path), [secret]).best_of.reason
    assert reason.startswith("It printed") and secret not in reason


@pytest.mark.parametrize(
    ("output", "quote", "lit"),
    [
        ("1\tif a:\n2\t\n3\t    return a - b", "if a:\n  return a - b", ["if a:", "return a - b"]),
        ("a.py:7:total = a - b  # sum\r\nnext", "total = a - b", ["total = a - b"]),
        ("12\t12", "12", ["12"]),
        ("return None\nother\nreturn None", "return None", ["return None", "return None"]),
        ("^Ireturn a - b$", "\treturn a - b\n", ["return a - b"]),
        ("😀 <b>&amp; was printed", "<b>&amp; was", ["<b>&amp; was"]),
        ("nothing like it", "return a - b", []),
    ],
)
def test_the_lit_text_is_what_the_gate_matched(tmp_path, output, quote, lit):
    assert inside("mark", report_of(store_run(tmp_path, outputs=[output], quote=quote))) == lit


def test_text_stays_text_and_secrets_stay_out(tmp_path):
    token, odd = "ghp_" + "a1" * 18, '</script><img src=x onerror="1">{{ 7*7 }}\x1b[2J\u202e\ud800'
    patch = PATCH.replace("a + b", f"'my-own-key' + '{token}' + '</span><img>'")
    store_run(tmp_path, odd, [f"{token}\n{odd}\nx = a - b"], patch=patch, summary=odd, error=odd)
    page = report_of(tmp_path, ["my-own-key"])
    assert "<img" not in page and page.count("</script>") == 1 and "{{ 7*7 }}␛[2J&lt;U+202E&gt;\ufffd" in page
    assert token not in page and "my-own-key" not in page
    assert inside("mark", page) == ["x = a - b"]


def test_unfinished_runs_and_earlier_tries_open(tmp_path):
    store_run(tmp_path / "earlier-1", patch=PATCH.replace("a + b", "a * b"))
    with (store_run(tmp_path, ended=False) / "trajectory.jsonl").open("a") as file:
        file.write('{"type": "step", "num')
    page = report_of(tmp_path)
    assert "There is no patch yet." in page and 'id="at-o1"' in page
    assert "Earlier try 1" in page and "*" in inside("em", page)


def test_an_imported_run_shows_where_the_replaced_lines_were_seen(tmp_path):
    page = report_of(save_logs(tmp_path, [mini_log("first")]) / "0.traj.json")
    assert "imported from mini-swe-agent-1" in page and "Not cited." in page and 'id="proof"' not in page
    assert inside("mark", page) == ["subtotal = sum(prices[1:])"]


def test_bad_input_is_named_and_nothing_is_overwritten(tmp_path):
    good, damaged = store_run(tmp_path / "good"), store_run(tmp_path / "damaged") / "trajectory.jsonl"
    damaged.write_text(damaged.read_text().replace('"replies"', '"'))
    (tmp_path / "other.json").write_text('{"a": 1}')
    for name, said in {"": "holds 2 runs", "damaged": "line 3", "other.json": "no trajectory", "no": "no run"}.items():
        with pytest.raises(InputError, match=said):
            single_run(str(tmp_path / name))
    done = ctxagent("report", good, "--out", good / "patch.diff")
    assert done.returncode == 2 and ".html" in done.stderr and (good / "patch.diff").read_text() == PATCH


def test_a_hunk_numbers_its_lines_and_marks_the_words_that_changed():
    diff = "@@ -7,2 +9,2 @@ def f():\n keep\r\n-total = a - b\r\n\\ No newline at end of file\n+total = a + b"
    hunk = hunk_lines(diff)
    assert (hunk.heading, hunk.added, hunk.removed) == ("def f():", 1, 1)
    assert [line[0:1] + line[2:] for line in hunk.lines] == [
        ("same", 7, 9),
        ("removed", 8, ""),
        ("remark", "", ""),
        ("added", "", 10),
    ]
    assert [text for line in hunk.lines for text, differs in line.words if differs] == ["-", "+"]


TEXTS = st.text("ab \t\n.", max_size=40)


@settings(max_examples=60)
@given(TEXTS, TEXTS)
def test_marking_a_difference_loses_no_text(left, right):
    rows = [row for stretch in side_by_side(left, right) for row in stretch.rows]
    for side, whole in enumerate((left, right)):
        assert "\n".join("".join(text for text, _ in row[side]) for row in rows if row[side] is not None) == whole


def test_overlapping_citations_are_cut_apart():
    evidence = [Evidence(1, "o1", "valid", spans=((4, 8),)), Evidence(2, "o1", "valid", spans=((6, 10),))]
    _, line = marked_lines("x\n7\tabcdefg", evidence)
    assert line == ("7", [("ab", "1"), ("cd", "1 2"), ("ef", "2"), ("g", "")])


def test_a_patch_that_was_changed_after_the_run_is_not_shown_as_proven(run):
    out = run(view(), fix(), bash(CHECK), submit("o3")).result.out
    assert single_run(str(out)).row.status == "proven"
    (out / "patch.diff").write_text((out / "patch.diff").read_text().replace("a + b", "launch()"))
    altered = single_run(str(out))
    assert altered.row.status == "altered" and "changed after the run" in report_of(out)
    assert [each.verdict for each in altered.hunks[0].evidence] == ["seen"]


def test_a_killed_run_shows_its_edits_with_their_citations(run):
    twice = edit("calc.py", "a + b", "b + a")
    relabel = edit("calc.py", "total of", "sum of", cite("o1", 'label = f"total of {total}"'))
    out = run(bash("cat .gitignore calc.py"), fix(FROM_ISSUE), fix([]), relabel, twice).result.out
    file = out / "trajectory.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    page, (first, second) = report_of(out), single_run(str(out)).hunks
    assert first.diff == "@@ -2,1 +2,1 @@\n-    return a - b\n+    return b + a" and first.calls == ["o2", "o5"]
    assert [each.source for each in first.evidence] == ["issue"] and second.evidence[0].places == ("calc.py:11",)
    assert "Not cited" not in page and "No verdict yet" in first_screen(page) and download_in(page) is None


@settings(max_examples=80)
@given(st.lists(st.lists(st.sampled_from(["a\n", "b\n", "c\n"]), max_size=6), min_size=2, max_size=5))
def test_the_edits_so_far_lead_from_the_base_to_the_file_as_it_is(versions):
    replies = []
    for old, new in itertools.pairwise(versions):
        splices = [
            Splice(start=h.old.start, removed=[old[i] for i in h.old], added=[new[i] for i in h.new])
            for h in hunks(old, new)
        ]
        change = FileChange(path="a", role="patch", mode="100644", splices=splices)
        replies.append(Reply(id=f"o{len(replies)}", call_id="c", tool="bash", text="", changes=[change]))
    lines = list(versions[0])
    for edit_made in edits_so_far(replies):
        (hunk,) = read_hunks(edit_made.as_patch)
        removed, added = ([f"{line[1:]}\n" for line in hunk.lines if line[0] == sign] for sign in "-+")
        place = slice(hunk.new_start - 1, hunk.new_start - 1 + len(removed))
        assert lines[place] == removed == versions[0][hunk.old_start - 1 :][: len(removed)]
        lines[place] = added
    assert lines == versions[-1]
