"""cargo, go and ctest in real sandboxes."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

RUST = next(iter(sorted(Path.home().glob(".rustup/toolchains/stable-*"))), None)
LIBRARY = """\
pub mod inner;
/// ```
/// assert_eq!(calc::one(), 1);
/// ```
/// ```
/// assert_eq!(calc::one(), 2);
/// ```
pub fn one() -> i32 { 1 }
"""
INNER = """\
#[cfg(test)]
mod tests {
    #[test] fn fails() { println!("test printed ... ok"); assert_eq!(1, 2); }
    #[test] fn é() {}
    #[test] #[ignore] fn ignored() {}
}
"""
GO = """\
package calc
import ("fmt"; "testing")
func TestFails(t *testing.T) { fmt.Println("--- PASS: TestPrinted (0.00s)"); t.Fatal("wrong sum") }
func TestTable(t *testing.T) {
    for _, name := range []string{"a b", "é[1]", "same", "same"} { t.Run(name, func(t *testing.T) {}) }
}
func TestSkipped(t *testing.T) { t.Skip() }
"""
CMAKE = """\
cmake_minimum_required(VERSION 3.19)
project(calc NONE)
enable_testing()
add_test(NAME fails COMMAND sh -c "echo '    Start 9: printed'; echo wrong sum; exit 1")
add_test(NAME "a b (é)" COMMAND true)
add_test(NAME disabled COMMAND false)
set_tests_properties(disabled PROPERTIES DISABLED ON)
add_test(NAME last COMMAND sh -c "test ! -f ../hang || sleep 600")
"""


@pytest.mark.skipif(not RUST, reason="needs rustup's stable toolchain")
def test_cargo(project, statuses):
    manifest = (
        '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n[[test]]\nname = "own"\nharness = false\n'
    )
    files = {"Cargo.toml": manifest, "src/lib.rs": LIBRARY, "src/inner.rs": INNER, ".gitignore": "target\nCargo.lock\n"}
    files |= {"tests/api.rs": "#[test] fn works() {}\n", "tests/own.rs": "fn main() {}\n"}
    project = project(files, mounts=[RUST])
    command = "cargo test --workspace --offline -q"
    run = project.run(command)
    inner = {"fails": "failed", "é": "passed", "ignored": "skipped"}
    expected = {f"src/lib.rs::inner::tests::{name}": status for name, status in inner.items()}
    expected |= {"src/lib.rs - one (doctest)": "passed", "src/lib.rs - one (doctest) (duplicate 2)": "failed"}
    expected |= {"tests/api.rs::works": "passed", "tests/own.rs": "passed"}
    assert statuses(run) == expected, run.output
    assert (run.runner, run.exit_code, run.complete) == ("cargo", 101, True)
    failure = run.results["src/lib.rs::inner::tests::fails"]
    assert (failure.file, "left: 1" in failure.message) == ("src/inner.rs", True)
    assert list(project.run(command, files=["tests/api.rs"]).results) == ["tests/api.rs::works"]
    one = "src/lib.rs::inner::tests::é"
    assert list(project.run(command, tests={one: run.results[one]}).results) == [one]
    assert project.pasted(run, one, "tests/api.rs::works").exit_code == 0
    assert project.shell(project.suite.command_for({"tests/api.rs::gone": failure})).exit_code

    project.write({"tests/broken.rs": "#[test] fn new() { calc::two(); }\n"})
    broken = project.run(command)
    assert (statuses(broken), broken.complete, list(broken.unloadable)) == (expected, True, ["tests/broken.rs"])
    project.write({"tests/broken.rs": "#[test] fn dies() { std::process::abort(); }\n"})
    crashed = project.run(command, files=["tests/broken.rs"])
    assert (crashed.unfinished, crashed.complete) == (["tests/broken.rs::dies"], False)
    project.write({"src/lib.rs": "pub fn one( {"})
    assert "unclosed delimiter" in project.run(command).load_error("tests/api.rs")


@pytest.mark.skipif(not shutil.which("go"), reason="needs go")
def test_go(project, statuses):
    other = 'package other\nimport "testing"\nfunc TestOther(t *testing.T) {}\n'
    files = {"go.mod": "module example.com/calc\ngo 1.20\n", "calc_test.go": GO, "other/o_test.go": other}
    files |= {
        "broken/b_test.go": "package broken\nvar x = missingName\n",
        "Makefile": "test:\n\tgo test -failfast ./...\n",
    }
    project = project(files)
    run = project.run("make test", timeout=600, first=["other/o_test.go"])
    names = ["TestTable", *(f"TestTable/{name}" for name in ("a_b", "é[1]", "same", "same#01"))]
    expected = dict.fromkeys(names, "passed") | {"TestFails": "failed", "TestSkipped": "skipped"}
    expected = {f"example.com/calc::{name}": status for name, status in expected.items()}
    assert statuses(run) == expected | {"example.com/calc/other::TestOther": "passed"}, run.output
    assert (run.runner, run.exit_code, run.complete) == ("go", 1, True)
    failure = run.results["example.com/calc::TestFails"]
    assert (failure.file, "wrong sum" in failure.message) == ("calc_test.go", True)
    assert "missingName" in run.load_error("broken/b_test.go")
    assert project.pasted(run, "example.com/calc::TestTable/é[1]").exit_code == 0
    narrow = project.run("go test ./...", files=["other/o_test.go"])
    assert (list(narrow.results), narrow.exit_code) == (["example.com/calc/other::TestOther"], 0)
    assert project.shell(project.suite.command_for({"example.com/calc::TestGone": failure})).exit_code

    project.write({"other/o_test.go": other + 'func TestPanics(t *testing.T) { panic("no") }\n'})
    panicked = project.run("go test ./other")
    assert (sorted(statuses(panicked).values()), panicked.complete) == (["failed", "passed"], False)


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs ctest")
def test_ctest(project, statuses):
    project = project({"CMakeLists.txt": CMAKE})
    command = "cmake -B build && cmake --build build && ctest --test-dir build --output-on-failure --stop-on-failure"
    run = project.run(command)
    assert statuses(run) == {"fails": "failed", "a b (é)": "passed", "disabled": "skipped", "last": "passed"}, (
        run.output
    )
    assert (run.runner, run.exit_code, run.complete) == ("ctest", 8, True)
    assert "wrong sum" in run.results["fails"].message
    assert list(project.run(command, tests={"a b (é)": run.results["a b (é)"]}).results) == ["a b (é)"]
    assert project.pasted(run, "a b (é)").exit_code == 0
    assert project.shell(project.suite.command_for({"gone": run.results["last"]})).exit_code
    project.write({"hang": ""})
    hung = project.run("ctest --test-dir build", timeout=3)
    assert (len(hung.results), hung.unfinished, hung.complete) == (3, ["last"], False)
    project.write({"CMakeLists.txt": "not cmake("})
    assert "Parse error" in project.run(command).load_error(None)
