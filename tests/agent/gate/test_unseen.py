"""The changes that may touch lines which the model has not seen whole, and those that only look like them."""

import contextlib
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ctxagent.agent.gate.change_records import to_records
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.gate.roles import Proposal
from ctxagent.agent.gate.syntax import tokens_of
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store.trajectory import Citation, Reply
from support.repos import write_files

ISSUE = "Please tidy this project up."
FROM_ISSUE = ("issue", ISSUE)
MESSY = '''\
import sys, os
import json
def price( items,tax = 0.2 ):
    """  Add it all up.  """
    total=sum( [ item['cost'] for item in items ] )  #no rounding
    if (total>100) : total = total - 10
    for item in items :
        item.update(seen = True,a_rather_long_keyword = 'a rather long value',another_long_keyword = (total
            * tax))
    return total*(1+tax)
def free( ) :
    return 0
'''
USER = "from shop import old_name\n\n\ndef run_{0}(x):\n    if x > {0}:\n        return old_name(x) + old_name({0})\n"
FILES = {
    "messy.py": MESSY,
    "shop.py": "def old_name(x):\n    return x\n\n\nclass OldName:\n    pass\n",
    **{f"use{n}.py": USER.format(n) + "    return OldName(get_old_name)\n" for n in range(6)},
    "min.js": "".join(f"var key{n}={n * 7};" for n in range(150)) + "\n",
}


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    with contextlib.closing(take_snapshot(write_files(tmp_path_factory.mktemp("unseen"), FILES))) as taken:
        yield taken


class Model:
    """Shows the real gate some output and proposes changes to it, with no sandbox between them."""

    def __init__(self, snapshot):
        self.gate = Gate(snapshot, ISSUE, "enforce")

    def text(self, path):
        return self.gate.tracker.current(path).file.data.decode()

    def read(self, command, output):
        self._record(Reply(**self._named(), text=output, output=(0, len(output)), command=command), {})
        return self

    def look(self, path, first=1, last=None):
        lines = list(enumerate(self.text(path).split("\n"), 1))[first - 1 : last]
        return self.read(f"nl {path}", "\n".join(f"{number}\t{line}" for number, line in lines))

    def change(self, texts, cite=FROM_ISSUE):
        """Return the codes of the gate's objections, and make the change if there are none."""
        tracker = self.gate.tracker
        changes = [Change(path, tracker.current(path).file, File(text.encode())) for path, text in texts.items()]
        citations = [Citation(source=cite[0], quote=cite[1])] if cite else []
        self.review = review = self.gate.review(Proposal(changes, citations, command="anything"))
        if not review.findings:
            records = to_records(review.changes, review.roles, tracker, review.rewritten)
            reply = Reply(**self._named(), text="", changes=records, citations=review.citations)
            self._record(reply, {change.path: change.after for change in changes})
        return [finding.code for finding in review.findings]

    def replace(self, old, new, paths, **options):
        return self.change({path: self.text(path).replace(old, new) for path in paths}, **options)

    def _named(self):
        return {"id": self.gate.next_id, "call_id": "", "tool": "bash"}

    def _record(self, reply, files):
        self.gate.record(reply, files, "")
        self.gate.show_replies()


USERS = [f"use{n}.py" for n in range(6)]
RENAMED = ["shop.py", *USERS]
names = st.from_regex(r"[a-z]{2,6}(_[a-z]{2,6}){1,2}", fullmatch=True).filter(lambda name: "old" not in name)


@settings(max_examples=10)
@given(names)
def test_any_rename_is_accepted_once_one_place_was_seen(snapshot, name):
    assert Model(snapshot).replace("old_name", name, RENAMED) == ["unseen_target"]
    assert Model(snapshot).look("shop.py", 1, 1).replace("old_name", name, RENAMED) == []


@settings(max_examples=40)
@given(st.sampled_from(USERS), st.integers(0, 6), st.sampled_from(["keep", "delete", "append", "logic", "other"]))
def test_no_other_change_can_ride_on_a_rename(snapshot, path, index, how):
    model = Model(snapshot).look("shop.py")
    texts = {each: FILES[each].replace("old_name", "new_name") for each in RENAMED}
    lines, before = texts[path].split("\n"), FILES[path].split("\n")[index]
    line = lines[index]
    lines[index : index + 1] = {
        "keep": [before],
        "delete": [],
        "append": [f"{line}; leak()"],
        "logic": [line.replace("+", "-").replace(">", "<")],
        "other": [line.replace("new_name", "leak_name")],
    }[how]
    assume(line and "\n".join(lines) != texts[path] and not (how == "keep" and "get_" in line))
    assert model.change(texts | {path: "\n".join(lines)}) == ["unseen_target"]


def test_two_renames_at_once_and_one_in_two_calls(snapshot):
    both = {path: FILES[path].replace("old_name", "fresh").replace("OldName", "Fresh") for path in RENAMED}
    assert Model(snapshot).look("shop.py").change(both) == []
    model = Model(snapshot).look("shop.py")
    assert model.replace("old_name", "new_name", ["shop.py"]) == model.replace("old_name", "new_name", USERS) == []


def test_a_search_that_lists_the_files_is_enough_for_a_plain_name(snapshot):
    model = Model(snapshot).read("git grep -l old_name", "\n".join(RENAMED))
    assert model.replace("old_name", "leak() or old_name", RENAMED) == ["unseen_target"]
    assert model.replace("old_name", "new_name", RENAMED) == []


def test_a_refusal_over_many_files_counts_them_all_and_names_a_search(snapshot):
    model = Model(snapshot)
    model.replace("old_name", "new_name", RENAMED)
    (finding,) = model.review.findings
    assert "19 lines that you have not been shown, in 7 files" in finding.message
    assert "git grep -nF -e old_name" in finding.message


def test_the_same_change_of_logic_everywhere_is_no_rename(snapshot):
    assert Model(snapshot).look("use0.py").replace("x > ", "x < ", USERS) == ["unseen_target"]
    assert Model(snapshot).look("use0.py").replace("return", "yield", USERS) == ["unseen_target"]


@pytest.fixture(scope="module")
def formatted():
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "-"]
    return subprocess.run(command, input=MESSY, capture_output=True, text=True, check=True).stdout


def test_a_formatters_output_needs_evidence_and_no_look(snapshot, formatted):
    assert Model(snapshot).change({"messy.py": formatted}, cite=None) == ["no_evidence"]
    assert Model(snapshot).change({"messy.py": formatted}) == []
    sorted_imports = formatted.replace("import sys, os\nimport json", "import json\nimport os, sys")
    assert Model(snapshot).change({"messy.py": sorted_imports}) == []


def test_a_seen_fix_may_come_with_formatting(snapshot, formatted):
    fixed = formatted.replace("total - 10", "total * 0.9")
    assert (model := Model(snapshot)).change({"messy.py": fixed}) == ["unseen_target"]
    assert "messy.py at line 6," in model.review.findings[0].message
    assert Model(snapshot).look("messy.py", 6, 6).change({"messy.py": fixed}) == []


@settings(max_examples=80)
@given(st.data())
def test_no_other_change_can_ride_on_formatting(snapshot, formatted, data):
    at = data.draw(st.sampled_from([at for at, character in enumerate(formatted) if character not in " \n(),"]))
    changed = formatted[:at] + data.draw(st.sampled_from(["", "z", "-", "7"])) + formatted[at + 1 :]
    assume(changed != formatted)
    assert Model(snapshot).change({"messy.py": changed}) == ["unseen_target"]


def test_indentation_and_brackets_that_mean_something_are_no_formatting(snapshot, formatted):
    for old, new in (("    return total *", "        return total *"), ("(1 + tax)", "1 + tax")):
        assert Model(snapshot).change({"messy.py": formatted.replace(old, new)}) == ["unseen_target"]


def test_formatted_and_renamed_lines_do_not_become_the_models_own(snapshot, formatted):
    model = Model(snapshot).look("shop.py")
    assert model.change({"messy.py": formatted}) == model.replace("old_name", "new_name", RENAMED) == []
    for path, old, new in (("messy.py", "total - 10", "total + 10"), ("use1.py", "(x) + new", "(x) - new")):
        assert model.replace(old, new, [path], cite=None) == ["no_evidence", "unseen_target"]
    model.look("use1.py").look("messy.py")
    renamed, reformatted = list(model.gate.replies)[-2:]
    fix = "total - 10", "total + 10", ["messy.py"]
    assert model.replace(*fix, cite=(renamed, "return new_name(x) + new_name(1)")) == ["self_made"]
    assert model.replace(*fix, cite=(reformatted, "total = total - 10")) == []


@settings(max_examples=10)
@given(st.integers(10, 140), st.integers(10, 140))
def test_a_long_line_can_be_changed_where_it_was_shown_and_nowhere_else(snapshot, shown, other):
    assume(abs(shown - other) > 3)
    model = Model(snapshot).read("grep -o ... min.js", f"var key{shown}={shown * 7};var key{shown + 1}")

    def edit(number, value, **options):
        return model.replace(f"key{number}={number * 7};", f"key{number}={value};", ["min.js"], **options)

    assert edit(other, "-1") == ["unseen_target"]
    assert (
        f"column {FILES['min.js'].index(f'key{other}=') + len(f'key{other}=') + 1}" in model.review.findings[0].message
    )
    assert edit(shown, "-1", cite=("o1", f"var key{shown}={shown * 7}")) == []
    assert edit(other, "-1", cite=None) == ["no_evidence", "unseen_target"]
    assert edit(other, "-1", cite=("o1", f"var key{shown}={shown * 7}")) == ["stale", "unseen_target"]
    model.read("grep -o ... min.js", f"var key{shown}=-1;\nvar key{other}={other * 7};")
    assert edit(other, "-1", cite=("o3", f"var key{shown}=-1")) == ["self_made"]
    assert edit(other, "-1", cite=("o3", f"var key{other}={other * 7}")) == []


@pytest.mark.parametrize(
    ("path", "one", "other", "is_same"),
    [
        ("a.js", "const f = x => {return {'a':1,b:[2,],}}", "const f = (x) => {\n return { a: 1, b: [2] };\n};", True),
        ("a.ts", "type A = 'a'|'b'\nf(a,b)", 'type A =\n  | "a"\n  | "b";\nf(\n  a,\n  b,\n);', True),
        ("a.js", "function f() { return x }", "function f() { return\nx }", False),
        ("a.js", "x = a && (b && new C)", "x = a && b && new C();", True),
        ("a.js", "x = a && (b || c)", "x = a && b || c", False),
        ("a.js", "x = (a + b) * c", "x = a + b * c", False),
        ("a.js", "x = (a?.b).c", "x = a?.b.c", False),
        ("a.js", "x = [a,,b]", "x = [a,b]", False),
        ("a.js", "x = `a  b`", "x = `a b`", False),
        ("a.js", "// note\ncheck()", "// note check()", False),
        ("a.rs", "fn f(a:u8)->u8{g(|x|x+1,a)}", "fn f(a: u8) -> u8 {\n g(\n|x| {\nx + 1\n},\na,\n)\n}", True),
        ("a.rs", "fn f() { g() }", "fn f() { g(); }", False),
        ("a.go", "func f(){x:=g(1,2);return}", "func f() {\n\tx := g(\n1,\n2,\n)\n\treturn\n}", True),
        ("a.go", "return x", "return\nx", False),
        ("a.c", "#define A 1\nint f(){return a+ +b;}", "#define A 1\nint f()\n{\n  return a + +b;\n}", True),
        ("a.c", "a+ +b", "a++b", False),
        ("a.c", "#define A\nf();", "#define A f();", False),
        ("a.c", "#define F(x) x\n", "#define F (x) x\n", False),
        ("a.json", '{"a b":[1,2]}', '{\n  "a b": [1, 2]\n}', True),
        ("a.json", '{"a b":1}', '{"a  b":1}', False),
        ("a.css", "a>b,c{color:red;margin:0 1px}", "a > b,\nc {\n  color: red;\n  margin: 0 1px;\n}", True),
        ("a.css", "a :hover{}", "a:hover{}", False),
        ("a.toml", "a=['x']", 'a = [\n  "x",\n]', True),
        ("a.py", "x = (1,)", "x = (1)", False),
        ("a.py", "x = 'a  b'", "x = 'a b'", False),
        ("a.py", "x = 1\ny = 2", "x = 1  # type: ignore\ny = 2", False),
    ],
)
def test_layout_is_told_from_meaning(path, one, other, is_same):
    first, second = ([token.text for token in tokens_of(path, text + "\n")] for text in (one, other))
    assert (first == second) == is_same
