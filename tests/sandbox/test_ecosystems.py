"""Each ecosystem's own tool, installing for real. Most of these reach the package index."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ctxagent.sandbox.files import File
from support.indexes import Index
from support.repos import git, make_repo, write_files

pytestmark = pytest.mark.full

PROJECT = '[project]\nname = "{}"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = [{}]\n'
FLIT = '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'
VERSIONS = "python -c 'import six, idna; print(six.__version__, idna.__version__)'"


@pytest.fixture
def kind():
    return "bubblewrap"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def on_host(folder, *command):
    quiet = {"PDM_CHECK_UPDATE": "false", "PIPENV_IGNORE_VIRTUALENVS": "1", "WORKON_HOME": str(folder.parent / "venvs")}
    quiet |= {"POETRY_VIRTUALENVS_PATH": quiet["WORKON_HOME"], "UV_PYTHON": sys.executable}
    done = subprocess.run(command, cwd=folder, env=os.environ | quiet, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def uv(folder, *arguments):
    pytest.importorskip("uv")
    on_host(folder, sys.executable, "-m", "uv", *arguments)


def run_tests(box):
    assert box.workspace.environment.warnings == []
    return "".join(map(box.output, box.workspace.environment.recipe.tests))


GROUP = '[dependency-groups]\ndev = ["idna==3.4"]\n'
MANIFESTS = {
    "uv": ("pyproject.toml", PROJECT.format("shop", '"six==1.15.0"') + GROUP),
    "pdm": ("pyproject.toml", PROJECT.format("shop", '"six==1.15.0"') + GROUP + "[tool.pdm]\ndistribution = false\n"),
    "poetry": (
        "pyproject.toml",
        '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = "^3.11"\nsix = "==1.15.0"\n'
        '[tool.poetry.group.dev.dependencies]\nidna = "==3.4"\n',
    ),
    "pipenv": ("Pipfile", '[packages]\nsix = "==1.15.0"\n[dev-packages]\nidna = "==3.4"\n'),
}


@pytest.mark.parametrize("tool", MANIFESTS)
def test_a_python_lock_file_is_installed_as_locked_through_a_mirror(start, tmp_path, monkeypatch, tool):
    name, text = MANIFESTS[tool]
    repo = write_files(tmp_path / "repo", {name: text, "shop.py": ""})
    lock = ["lock"] if tool == "uv" else ["tool", "run", "--from", tool.replace("pdm", "pdm[locked]"), tool, "lock"]
    uv(repo, *lock)
    write_files(repo, {name: text.replace("==", ">=")})
    if tool == "poetry":  # It keeps the versions, and records the new manifest.
        uv(repo, *lock)
    with Index(upstream="https://pypi.org") as mirror:
        monkeypatch.setenv("PIP_INDEX_URL", f"{mirror.url}/simple")
        box = start(repo)
    assert box.output(f"{tool} run {VERSIONS}").splitlines()[-1] == "1.15.0 3.4"
    assert "/simple/six/" in mirror.requests
    assert box.workspace.environment.warnings == []


def test_a_uv_member_with_a_published_name_is_the_trees_from_the_root_and_from_a_member(start, tmp_path):
    root = '[tool.uv.workspace]\nmembers = ["p/*"]\n[tool.uv.sources]\nidna = { workspace = true }\n'
    files = {"pyproject.toml": root, "p/idna/pyproject.toml": PROJECT.format("idna", "") + 'description = ""\n' + FLIT}
    files |= {"p/idna/idna.py": "__version__ = 'ours'", "p/app/app.py": ""}
    files |= {"p/app/pyproject.toml": PROJECT.format("app", '"idna", "six==1.15.0"') + 'description = ""\n' + FLIT}
    uv(repo := make_repo(tmp_path / "repo", files), "lock")
    box = start(repo)
    box.write({"p/idna/idna.py": File(b"__version__ = 'edited'")})
    assert box.output(VERSIONS) == "1.15.0 edited\n"
    member = start(repo / "p/app")
    assert member.output(VERSIONS) == "1.15.0 ours\n" and member.workspace.environment.warnings == []
    assert (
        member.output("cd /; python -I -c 'import app, os; print(os.path.realpath(app.__file__))'")
        == "/testbed/app.py\n"
    )


def test_with_pip_the_trees_package_wins_and_the_version_comes_from_a_tag(start, tmp_path):
    pyproject = '[project]\nname = "shop"\ndynamic = ["version"]\ndependencies = ["idna", "six==1.15.0"]\n'
    pyproject += '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n[tool.setuptools_scm]\n'
    files = {"pyproject.toml": pyproject, "src/shop/__init__.py": "", "libs/idna/idna.py": "__version__ = 'ours'"}
    files["libs/idna/pyproject.toml"] = PROJECT.format("idna", "") + 'description = ""\n' + FLIT
    git(repo := make_repo(tmp_path / "repo", files), "tag", "v2.5")
    box = start(repo, history=True)
    assert box.output(VERSIONS) == "1.15.0 ours\n"
    assert box.output("python -c 'from importlib.metadata import version; print(version(\"shop\"))'") == "2.5\n"


def test_a_lock_file_that_cannot_be_installed_is_named(start, tmp_path):
    box = start(write_files(tmp_path, {"pyproject.toml": MANIFESTS["uv"][1], "uv.lock": "<<<<<<< HEAD", "shop.py": ""}))
    assert box.output(VERSIONS) == "1.15.0 3.4\n"
    assert box.workspace.environment.warnings[0].startswith("uv.lock was not honoured")


def node_workspace(folder, manager, number):
    link = "*" if manager in ("npm", "yarn@1") else "workspace:*"
    app = {"name": "app", "version": "1.0.0", "scripts": {"test": "node test.js"}}
    files = {
        "package.json": json.dumps({"private": True, "workspaces": ["p/*"]}),
        "p/app/package.json": json.dumps(app | {"dependencies": {"is-number": number, "is-odd": link}}),
        "p/app/test.js": "console.log(require('is-number/package.json').version, require('is-odd'))",
        "p/odd/package.json": json.dumps({"name": "is-odd", "version": "1.0.0"}),
        "p/odd/index.js": "module.exports = 'ours'",
        ".gitignore": "node_modules\n.yarn\n.pnp.*\n",
    }
    return write_files(folder, files | ({"pnpm-workspace.yaml": "packages:\n  - 'p/*'\n"} if "pnpm" in manager else {}))


@needs("npm")
@pytest.mark.parametrize("manager", ["npm", "pnpm@10", "yarn@1", "@yarnpkg/cli-dist@4"])
def test_a_node_workspace_is_installed_as_locked_and_follows_a_patch(start, tmp_path, monkeypatch, manager):
    repo = node_workspace(tmp_path / "repo", manager, "^6.0.0")
    monkeypatch.setenv(
        "YARN_NPM_REGISTRY_SERVER" if "cli-dist" in manager else "YARN_REGISTRY", "https://registry.npmjs.org"
    )
    program = [] if manager == "npm" else ["npx", "--yes", "--package", manager]
    on_host(repo, *program, "yarn" if "yarn" in manager else manager.partition("@")[0], "install")
    box = start(make_repo(repo, {}))
    assert "6.0.0 ours" in run_tests(box)
    manifest = (repo / "p/app/package.json").read_bytes().replace(b"^6.0.0", b"7.0.0")
    patched, result = box.patched({"p/app/package.json": File(manifest)})
    assert result.untested is None
    script = "node -r /testbed/.pnp.cjs test.js" if "cli-dist" in manager else "node test.js"
    assert "7.0.0 ours" in patched.output(f"cd p/app && {script}")
    if "cli-dist" not in manager:
        assert "6.0.0 ours" in run_tests(start(repo / "p/app"))


@needs("corepack")
def test_a_set_up_of_the_users_can_enable_corepack(start, repo):
    assert start(repo, setup="corepack enable").output("command -v pnpm") == "/env/bin/pnpm\n"


@needs("cargo")
def test_cargo_builds_the_forks_own_sources_and_follows_a_patch(start, tmp_path):
    manifest = (
        '[package]\nname = "shop"\nversion.workspace = true\nedition = "2021"\n[dependencies]\nhelper = "=1.0.0"\n'
    )
    with Index() as index:
        index.add_crate("helper", "1.0.0")
        index.add_crate("helper", "2.0.0")
        mirror = f'[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+{index.url}/"\n'
        files = {
            "Cargo.toml": '[workspace]\nmembers = ["shop"]\npackage.version = "0.1.0"',
            "shop/Cargo.toml": manifest,
        }
        code = '#[test] fn it() { println!("first {}", helper::V) }'
        repo = make_repo(
            tmp_path, files | {"shop/src/lib.rs": code, ".cargo/config.toml": mirror, ".gitignore": "target"}
        )
        assert "1 passed" in run_tests(start(repo))
        os.utime(write_files(repo, {"shop/src/lib.rs": code.replace("first", "later")}) / "shop/src/lib.rs", (0, 0))
        box = start(repo)
        output = box.output("cargo test -- --nocapture")
        assert "later 1.0.0" in output and "Compiling helper" not in output
        patched, result = box.patched({"shop/Cargo.toml": File(manifest.replace("=1.", "=2.").encode())})
    assert result.untested is None and "later 2.0.0" in patched.output("cargo test -- --nocapture")


@needs("cargo")
def test_a_cargo_member_can_be_the_repository(start, tmp_path):
    crate = '[package]\nname = "{}"\nversion.workspace = true\nedition = "2021"\n'
    files = {
        "Cargo.toml": '[workspace]\nmembers = ["c/*"]\npackage.version = "0.1.0"',
        "c/b/Cargo.toml": crate.format("b"),
    }
    files |= {
        "c/a/Cargo.toml": crate.format("a") + '[dependencies]\nb = { path = "../b" }',
        "c/b/src/lib.rs": "pub fn f() {}",
    }
    assert "1 passed" in run_tests(
        start(make_repo(tmp_path, files | {"c/a/src/lib.rs": "#[test] fn it() { b::f() }"}) / "c/a")
    )


@needs("go")
def test_go_modules_are_downloaded_and_follow_a_patch(start, tmp_path, monkeypatch):
    module = "module shop\ngo 1.18\nrequire dep.example/dep v1.0.0\n"
    main = 'package main\nimport "dep.example/dep"\nfunc main() { println(dep.V) }'
    repo = write_files(tmp_path / "repo", {"go.mod": module, "main.go": main})
    with Index() as index:
        for version in ("v1.0.0", "v1.1.0"):
            index.add_go_module("dep.example/dep", version)
        for name, value in {"GOPROXY": index.url, "GONOSUMDB": "dep.example", "GOFLAGS": "-modcacherw"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("GOMODCACHE", str(tmp_path / "modules"))
        on_host(repo, "go", "mod", "download", "dep.example/dep@v1.1.0", "dep.example/dep@v1.0.0")
        box = start(repo)
        assert box.output("go run .") == "v1.0.0\n"
        patched, result = box.patched({"go.mod": File(module.replace("v1.0.0", "v1.1.0").encode())})
    assert result.untested is None and patched.output("GONOSUMDB=* go run -mod=mod .") == "v1.1.0\n"


@needs("cmake")
def test_cmake_builds_outside_the_tree(start, tmp_path):
    script = 'project(a C)\noption(A_BUILD_TESTS "" OFF)\nif(A_BUILD_TESTS)\nenable_testing()\n'
    script += "add_executable(t t.c)\nadd_test(t t)\nendif()"
    files = {"CMakeLists.txt": f"cmake_minimum_required(VERSION 3.20)\n{script}", "t.c": "int main() { return 0; }"}
    box = start(write_files(tmp_path, files))
    assert "0 tests failed out of 1" in run_tests(box) and box.changes() == []


@needs("gcc")
def test_an_extension_is_built_again_for_a_patch(start, tmp_path):
    source = (
        '#include <Python.h>\nstatic struct PyModuleDef m = {PyModuleDef_HEAD_INIT, "fast", "old"};\n'
        "PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&m); }"
    )
    setup = "from setuptools import *\nsetup(name='shop', ext_modules=[Extension('fast', ['fast.c'])])"
    box, show = (
        start(write_files(tmp_path, {"setup.py": setup, "fast.c": source})),
        "python -c 'import fast; print(fast.__doc__)'",
    )
    patched, result = box.patched({"fast.c": File(source.replace("old", "new").encode())})
    assert (box.output(show), patched.output(show), result.untested) == ("old\n", "new\n", None)
    broken, result = box.patched({"fast.c": File(b"not C")})
    assert broken.run(show).exit_code != 0 and "could not be built" in result.untested


@needs("npm")
def test_projects_of_two_ecosystems_in_sub_folders(start, tmp_path):
    web = {"scripts": {"test": "node --test"}, "dependencies": {"is-number": "6.0.0"}}
    files = {
        "api/requirements.txt": "six",
        "api/app.py": "import six",
        "api/tests/test_a.py": "import app\ndef test(): 1",
    }
    files |= {"web/package.json": json.dumps(web), "web/a.test.js": "require('is-number')"}
    box = start(write_files(tmp_path, files))
    output = run_tests(box)
    assert "1 passed" in output and "pass 1" in output
    assert [change.path for change in box.changes() if not change.path.startswith("/tmp")] == []
