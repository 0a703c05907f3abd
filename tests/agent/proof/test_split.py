"""Taking a patch apart, and putting any choice of its pieces together again."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.proof.split import SplitPatch
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.snapshot import take_snapshot
from support.repos import make_repo


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    taken = take_snapshot(make_repo(tmp_path_factory.mktemp("split") / "repo", {"README": "x"}))
    yield taken
    taken.close()


def split(snapshot, path, old, new):
    return SplitPatch(snapshot, [Change(path, File(old.encode()), File(new.encode()))])


def text(files, path):
    return files[path].data.decode()


def rust(code, tests):
    functions = "".join(f"/// Gives {value}.\nfn f{n}() -> u8 {{\n    {value}\n}}\n" for n, value in enumerate(code))
    cases = "".join(
        f'    #[test]\n    fn t{n}() {{\n        assert!(g("}}") == {v});\n    }}\n' for n, v in enumerate(tests)
    )
    return f"{functions}#[cfg(test)]\nmod tests {{\n{cases}}}\n"


def python(code, tests):
    examples = "".join(f"    >>> f0()\n    {value}\n" for value in [0, *tests])
    return (
        f'def f0():\n    """Count.\n\n{examples}    """\n'
        + "".join(f"    x = {value}\n" for value in code)
        + "    return x\n"
    )


def typescript(code, tests):
    cases = "".join(f"  it('{value}', () => {{\n    expect(`}}`).toBe({value})\n  }})\n" for value in tests)
    functions = "".join(f"export function f{n}(): number {{\n  return {v}\n}}\n" for n, v in enumerate(code))
    return f"{functions}if (import.meta.vitest) {{\n{cases}}}\n"


NUMBERS = st.lists(st.integers(0, 3), max_size=4)


@pytest.mark.parametrize(("path", "source"), [("lib.rs", rust), ("lib.py", python), ("lib.ts", typescript)])
@given(code=st.tuples(NUMBERS, NUMBERS), tests=st.tuples(NUMBERS, NUMBERS), newline=st.sampled_from(["\n", "\r\n"]))
def test_the_code_of_one_side_joins_the_tests_of_the_other(snapshot, path, source, code, tests, newline):
    def version(of_code, of_tests):
        return source(code[of_code], tests[of_tests]).replace("\n", newline)

    if version(0, 0) != version(1, 1):
        patch = split(snapshot, path, version(0, 0), version(1, 1))
        unchanged = {path: File(version(0, 0).encode())}
        assert text(unchanged | patch.only("fix"), path) == version(1, 0)
        assert text(unchanged | patch.only("test"), path) == version(0, 1)


@given(old=st.text("ab\n\r\xe9", max_size=30), new=st.text("ab\n\r\xe9", max_size=30), data=st.data())
def test_any_choice_of_pieces_holds_only_lines_of_the_two_sides(snapshot, old, new, data):
    patch = split(snapshot, "notes.c", old, new)
    files = patch.without(data.draw(st.sets(st.sampled_from(patch.pieces))))
    assert text(patch.without(), "notes.c") == new and patch.without(patch.pieces) == {}
    assert not files or set(text(files, "notes.c").split("\n")) <= {*old.split("\n"), *new.split("\n"), ""}


@pytest.mark.parametrize(
    "path", ["pkg/pod_spec.go", "src/ABTest.ts", "api/openapi-spec.yaml", "app/fixtures/lands.json"]
)
def test_a_name_that_only_sounds_like_a_tests_is_part_of_the_fix(snapshot, path):
    assert split(snapshot, path, "a\n", "b\n").paths("fix") == [path]


@pytest.mark.parametrize("head", ["type Pair[T = int] = T ?? T\n", "x = 1\ry = 2\rz = 3\r\n"])
def test_a_doctest_is_found_in_a_file_that_this_python_cannot_place(snapshot, head):
    assert not split(snapshot, "lib.py", head + python([], [3]), head + python([], [2])).fix


def test_a_manifests_settings_are_told_from_its_dependencies(snapshot):
    toml = '[project]\ndependencies = ["six=={}"]\n\n[tool.pytest.ini_options]\naddopts = "{}"\n'.format
    patch = split(snapshot, "pyproject.toml", toml(1, ""), toml(2, "-k x"))
    assert text(patch.only("fix"), "pyproject.toml") == toml(2, "")
    old, new = {"main": "a.js", "scripts": {"test": "jest"}}, {"main": "b.js", "scripts": {"test": "true"}}
    patch = split(snapshot, "package.json", json.dumps(old), json.dumps(new))
    assert json.loads(text(patch.only("fix"), "package.json")) == old | {"main": "b.js"}


@pytest.mark.parametrize(
    ("path", "old", "new", "is_same"),
    [
        ("a.py", "x = (1,2)\n", "# why\nx = (1, 2)\n", True),
        ("a.py", "x = '# a'\n", "x = '# b'\n", False),
        ("a.rs", "fn f() {}\n", "// why\nfn f() { }\n", True),
        ("a.rs", 'const A: &str = "a b";\n', 'const A: &str = "a  b";\n', False),
        ("a.ts", "let a = /x/\n", "/* why */ let a = /x/\n", True),
        ("a.js", "let a = `a ${b} c`\n", "let a = `a ${b}  c`\n", False),
        ("a.go", "package a\n", "//go:build linux\npackage a\n", False),
        ("a.c", "int a = b - -c;\n", "int a = b--c;\n", False),
    ],
)
def test_a_change_of_comments_alone_is_recognised(snapshot, path, old, new, is_same):
    assert split(snapshot, path, old, new).changes_no_code == is_same
