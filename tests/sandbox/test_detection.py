"""What is found in a repository's files. Nothing is installed here."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from ctxagent.sandbox.bubblewrap.toolchains import find_toolchains
from ctxagent.sandbox.docker.toolchains import base_image
from ctxagent.sandbox.environments.ecosystem import Request
from ctxagent.sandbox.environments.recipe import choose_recipe, find_projects
from ctxagent.sandbox.environments.tree import Tree
from ctxagent.sandbox.environments.versions import WantedVersion, specifier
from ctxagent.sandbox.files import File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store.config import ChecksConfig, EnvironmentConfig
from support.repos import make_repo, write_files

PROJECT = '[project]\nname = "shop"\nversion = "1"\n'
CRATE = '[package]\nname = "shop"\nversion = "0.1.0"\n'


def recipe(folder, checks=None, **config):
    with contextlib.closing(take_snapshot(folder)) as snapshot:
        return choose_recipe(snapshot, EnvironmentConfig(**config), checks)


def projects(files, *tools):
    tree = Tree.of({path: File(text.encode() if isinstance(text, str) else text) for path, text in files.items()})
    return find_projects(tree, Request(frozenset(tools)))[0]


def package(test=None, scripts=None, **fields):
    return json.dumps({"scripts": ({"test": test} if test else {}) | (scripts or {}), **fields})


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        ({"calc.py": "", "test_calc.py": ""}, ["pytest"]),
        ({"calc.py": ""}, []),
        ({"calc.js": "", "calc.test.js": "require('node:test')"}, ["node --test"]),
        ({"requirements.txt": "django", "manage.py": "", "app/tests.py": ""}, ["python manage.py test"]),
        ({"requirements.txt": "pytest-django", "manage.py": "", "app/tests.py": ""}, ["pytest"]),
        ({"pyproject.toml": PROJECT, "tests/runtests.py": "", "tests/a/tests.py": ""}, ["python tests/runtests.py"]),
        (
            {"api/pyproject.toml": PROJECT, "api/app.py": "", "api/test_a.py": "", "web/package.json": package("jest")},
            ["cd api && python -m pytest", "cd web && npm test"],
        ),
        (
            {"pyproject.toml": "[tool.uv.workspace]\nmembers = ['p/*']", "p/a/pyproject.toml": PROJECT}
            | {"p/a/tests/test_it.py": "", "tests/fixtures/x/package.json": package("jest")},
            ["cd p/a && python -m pytest"],
        ),
        ({"package.json": package('echo "Error: no test specified" && exit 1')}, []),
        ({"package.json": package("jest --watchAll")}, ["npx jest"]),
        ({"package.json": package("pnpm lint && vitest run"), "pnpm-lock.yaml": ""}, ["pnpm exec vitest run"]),
        ({"package.json": package("tape t", {"posttest": "npm audit"}, devDependencies={"tape": "5"})}, ["npx tape t"]),
        ({"package.json": package("mocha", {"pretest": "tsc"}), "yarn.lock": ""}, ["yarn test"]),
        (
            {"package.json": package("mocha", {"build": "tsc"}, main="dist/a.js"), "test/a.js": "require('../dist')"},
            ["npm run build && npm test"],
        ),
        (
            {"package.json": package(workspaces=["p/*"]), "p/a b/package.json": package("ava")},
            ["cd 'p/a b' && npm test"],
        ),
        ({"Cargo.toml": "[workspace]\nmembers = ['a']", "a/Cargo.toml": CRATE}, ["cargo test --workspace"]),
        ({"go.mod": "module a", "a_test.go": "", "tools/go.mod": "module b"}, ["go test ./..."]),
        ({"CMakeLists.txt": "project(a)"}, []),
    ],
)
def test_the_test_command(files, commands):
    assert [command for project in projects(files) for command in project.tests] == commands


def test_test_commands_are_found_with_the_users_own_set_up_or_image(tmp_path):
    write_files(tmp_path, {"package.json": package("vitest", devDependencies={"vitest": "3"})})
    for own in (recipe(tmp_path, setup="make"), recipe(tmp_path, image="mine")):
        assert (own.tests, own.variables["CI"], own.python) == (("npm test",), "true", None)
    assert (recipe(tmp_path, setup="make").script, recipe(tmp_path, image="mine").script) == ("make", "")


def test_groups_and_extras_follow_the_tests_and_the_checks():
    extras = "yaml = ['PyYAML']\nfast = ['orjson']\nall = ['PyYAML', 'orjson', 'torch']\nml = ['torch']"
    groups = "test = ['pytest']\ndev = ['ipython']\ndocs = ['sphinx']\nsecurity = ['bandit']"
    files = {
        "pyproject.toml": f"{PROJECT}[project.optional-dependencies]\n{extras}\n[dependency-groups]\n{groups}",
        "src/shop/__init__.py": "from . import fast\ntry:\n    import torch\nexcept ImportError: pass",
        "src/shop/fast.py": "import orjson",
        "tests/test_a.py": "import shop\ndef test():\n    pytest.importorskip('yaml')",
    }
    assert projects(files)[0].installer == "pip; groups dev, test; extras fast, yaml"
    assert projects(files, "bandit")[0].installer == "pip; groups dev, security, test; extras fast, yaml"


def test_manifests_as_people_save_them_read_like_clean_ones():
    clean = {"requirements.txt": "six\n-r more.txt\n", "more.txt": "idna  # why\n", "a.py": ""}
    saved = clean | {"requirements.txt": "six\r\n\r\n-r more.txt\r\n".encode("utf-16"), "more.txt": "\ufeffidna\r\n"}
    assert (
        projects(saved)[0].installation.requirements == projects(clean)[0].installation.requirements == ["six", "idna"]
    )


KEYS = "project tool poetry uv pdm workspace members dependencies dev-dependencies group extras source name version"
KEYS += " scripts test workspaces packages packageManager engines node package dependency-groups optional-dependencies"
VALUES = st.recursive(
    st.sampled_from(["", "*", "a b", "../x", "$(x)", "^1", 3, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES), st.sampled_from(["uv", "poetry", "pdm", "none"]))
def test_a_manifest_of_any_shape_is_read(content, tool):
    toml = "\n".join(f"{key} = {as_toml(value)}" for key, value in content.items())
    files = dict.fromkeys(["pyproject.toml", "Pipfile", f"{tool}.lock", "Cargo.toml", "setup.py"], toml)
    found = projects(files | {"package.json": json.dumps(content), "yarn.lock": toml, "a.py": ""})
    assert {project.ecosystem for project in found} == {"Python", "Node", "Rust"}


def test_what_the_cache_depends_on(tmp_path):
    write_files(tmp_path, {"app.py": "", "requirements.txt": "-r base.txt", "base.txt": "six", "native.c": ""})
    first, own_command = recipe(tmp_path).cache_key(), recipe(tmp_path, setup="make").cache_key()
    write_files(tmp_path, {"app.py": "edited", "native.c": "edited"})
    assert recipe(tmp_path).cache_key() == first and recipe(tmp_path, setup="make").cache_key() != own_command
    write_files(tmp_path, {"base.txt": "six==1.16.0"})
    assert recipe(tmp_path).cache_key() != first
    assert recipe(tmp_path, ChecksConfig(required=["ruff check ."])).cache_key() != recipe(tmp_path).cache_key()


def test_plain_files_need_no_installer(tmp_path):
    assert recipe(write_files(tmp_path / "a", {"calc.py": ""})).script == ""
    node = recipe(write_files(tmp_path / "b", {"package.json": "{}", "scripts/test_release.py": ""}))
    assert (node.script, node.python) == ("", None)


def test_an_incidental_package_json_is_left_out_unless_it_is_locked(tmp_path):
    files = {f"m{number}.py": "" for number in range(20)} | {"setup.py": "", "site.js": ""}
    write_files(tmp_path, files | {"package.json": package("grunt", devDependencies={"grunt": "1"})})
    assert [project.ecosystem for project in recipe(tmp_path).left_out] == ["Node"]
    owned = [bool(recipe(tmp_path).left_out_with([path])) for path in ("site.js", "package.json", "m1.py")]
    assert owned == [True, True, False]
    assert "npm ci" in recipe(write_files(tmp_path, {"package-lock.json": "{}"})).script


def test_a_member_takes_only_what_it_needs_of_its_workspace(tmp_path):
    files = {"package.json": package(workspaces=["p/*"]), "yarn.lock": "", "notes.txt": "", "p/lib/index.js": ""}
    files |= {f"p/{name}/package.json": package(name=name) for name in ("lib", "other")} | {"p/other/index.js": ""}
    make_repo(tmp_path, files | {"p/app/package.json": package(name="app", dependencies={"lib": "*"}), "x/a.js": ""})
    write_files(tmp_path, {".npmrc": "//registry.example/:_authToken=0123456789abcdef"})
    taken = ["p/lib/index.js", "p/lib/package.json", "p/other/package.json", "package.json", "yarn.lock"]
    assert recipe(tmp_path / "p/app").enclosing.tree.paths == taken
    assert recipe(tmp_path / "x").enclosing is recipe(tmp_path / "p/app", setup="make").enclosing is None


def test_a_deeper_file_that_reaches_for_a_credential_gets_none(tmp_path):
    write_files(tmp_path, {"a/b/requirements.txt": "six", "a/b/app.py": ""})
    assert recipe(tmp_path).config.credentials is None
    write_files(tmp_path, {"a/b/requirements.txt": "-i https://theirs.example/${PIP_INDEX_URL}"})
    assert recipe(tmp_path).config.credentials is False


@pytest.mark.parametrize(
    ("constraint", "inside", "outside"),
    [
        ("^1.2", "1.9", "2"),
        ("^0.2.3", "0.2.9", "0.3"),
        ("~1.2.3", "1.2.9", "1.3"),
        ("1.x", "1.5", "2"),
        (">= 1 <3", "2", "3"),
    ],
)
def test_ranges(constraint, inside, outside):
    assert list(SpecifierSet(specifier(constraint)).filter([inside, outside])) == [inside]


@pytest.mark.parametrize(
    ("files", "image"),
    [
        ({"pyproject.toml": PROJECT, ".python-version": "3.10\n"}, "python:3.10"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "~3.9"'}, "python:3.9"),
        ({"package.json": "{}", ".nvmrc": "lts/iron"}, "node:20"),
        ({"package.json": package(engines={"node": "^18 || ^20"})}, "node:20"),
        ({"go.mod": "module a", ".tool-versions": "golang 1.22.1"}, "golang:1.22.1"),
        ({"Cargo.toml": CRATE, "rust-toolchain.toml": '[toolchain]\nchannel = "1.80"'}, "rust:1.80"),
        ({"notes.txt": ""}, "buildpack-deps:stable"),
    ],
)
def test_the_default_image_follows_the_version_files(tmp_path, files, image):
    assert base_image(recipe(write_files(tmp_path, files))) == image


def test_a_dev_containers_image_is_read_from_json_with_comments(tmp_path):
    text = '// See https://containers.dev\n{"name": "a//b", /* x */ "image": "mine:1", // last\n}'
    write_files(tmp_path, {"go.mod": "module a", ".devcontainer/devcontainer.json": text})
    assert (recipe(tmp_path).dev_image, recipe(tmp_path, image="other").dev_image) == ("mine:1", None)


def test_a_version_managers_toolchain_is_chosen_and_a_missing_one_is_named(tmp_path, monkeypatch):
    for version in ("12.1.0", "14.2.0"):
        files = {"bin/node": f"#!/bin/sh\necho v{version}", "lib/node_modules/npm/package.json": ""}
        (write_files(tmp_path / f"versions/node/v{version}", files) / "bin/node").chmod(0o755)
    monkeypatch.setenv("NVM_DIR", str(tmp_path))
    found = find_toolchains([], None, {"Node": WantedVersion("12", ".nvmrc")})
    assert tmp_path / "versions/node/v12.1.0" in found.folders and not found.warnings
    (warning,) = find_toolchains([], None, {"Node": WantedVersion("99", ".nvmrc")}).warnings
    assert warning.startswith(".nvmrc asks for Node 99, which is not installed")
