"""The environment that a patch describes, against an index on loopback."""

import json
import shutil

import pytest

from ctxagent.sandbox.files import File
from support.indexes import Index, tarred
from support.repos import write_files

SHOW = "python -c 'import dep; print(dep.VERSION)'"
PROJECT = '[project]\nname = "shop"\nversion = "1"\ndependencies = ["dep"]\n[tool.uv]\npackage = false\n'
LOCK = '[[package]]\nname = "dep"\nversion = "{}"\nsource = {{ registry = "{}" }}\n'


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture
def index(monkeypatch):
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        monkeypatch.setenv("npm_config_registry", index.url)
        yield index


@pytest.fixture
def elsewhere():
    with Index() as server:
        yield server


def files(texts):
    return {path: File(text.encode()) for path, text in texts.items()}


@pytest.mark.parametrize(
    ("base", "patch", "reason"),
    [
        (
            {"requirements.txt": "dep"},
            {"requirements.txt": "dep @ https://a.example/d.whl"},
            "not a package of the index",
        ),
        ({"requirements.txt": "dep"}, {"requirements.txt": "-i https://a.example\ndep"}, "not a package of the index"),
        ({"requirements.txt": "dep"}, {"requirements.txt": "dep\n-e ./hook"}, "not a package of the index"),
        ({"pyproject.toml": PROJECT}, {"pyproject.toml": PROJECT + "sources.dep.git = 'x'"}, "a source that the base"),
        ({"pyproject.toml": PROJECT}, {"pyproject.toml": PROJECT + "index-url = 'https://a.example'"}, "a new index"),
        ({"pyproject.toml": PROJECT}, {"uv.lock": LOCK.format("2", "https://a.example")}, "a source that the base"),
        ({"pyproject.toml": PROJECT}, {"pyproject.toml": "[project"}, "cannot be read"),
        *(
            (
                {"package.json": "{}"},
                {"package.json": json.dumps({"dependencies": {"a": spec}})},
                "not a package of the",
            )
            for spec in ("someone/repo", "file:../x", "https://a.example/a.tgz", "git+ssh://a.example/a", "a.tgz", "..")
        ),
        ({"package.json": "{}"}, {".npmrc": "registry=https://a.example"}, "fetch from elsewhere"),
        (
            {"package.json": "{}", "package-lock.json": "{}"},
            {"package-lock.json": '{"packages": {"a": {"version": "1", "resolved": "https:\\/\\/a.example/-/a.tgz"}}}'},
            "a new source",
        ),
        ({"package.json": "{}", "yarn.lock": ""}, {"yarn.lock": '  resolved "https://a.example/-/a"'}, "a new source"),
        ({"Cargo.toml": "[package]"}, {"Cargo.toml": "[dependencies]\na.git = 'x'"}, "not a crate of the registry"),
        ({"go.mod": "module a"}, {"go.mod": "require a.example/b main"}, "not a version"),
        ({"CMakeLists.txt": "enable_testing()"}, {"CMakeLists.txt": "FetchContent_Declare(a URL x)"}, "an address"),
        ({"pom.xml": ""}, {"pom.xml": "<project/>"}, "does not know how"),
        ({"requirements.txt": "dep"}, {"requirements.txt": "dep==2"}, "your own"),
    ],
)
def test_a_change_that_cannot_be_put_into_effect_is_named(start, tmp_path, base, patch, reason):
    box = start(write_files(tmp_path, base | ({"a.py": ""} if "pyproject.toml" in base else {})), setup="true")
    _, result = box.patched(files(patch))
    assert result.environment is box.workspace.environment and result.manifests == []
    assert f"in {next(iter(patch))} was not tested" in result.untested and reason in result.untested


def test_other_changes_cost_nothing(start, tmp_path):
    box = start(write_files(tmp_path, {"pyproject.toml": PROJECT, "package.json": "{}", "a.py": ""}), setup="true")
    patch = {
        "a.py": "x",
        "pyproject.toml": PROJECT.replace('"1"', '"2"') + "[tool.ruff]",
        "package.json": '{"scripts": {"prepare": "x"}}',
    }
    _, result = box.patched(files(patch | {"notes.txt": "x", "/tmp/requirements.txt": "x"}))
    assert (result.environment, result.manifests, result.untested) == (box.workspace.environment, [], None)


@pytest.mark.full
def test_python_packages_follow_the_patch_and_get_no_way_out(start, tmp_path, index, elsewhere):
    call_out = f"import urllib.request; urllib.request.urlopen('{elsewhere.url}/called', timeout=2)"
    index.add_wheel("dep", "1")
    index.add_wheel("dep", "2", requires=["below>=1"], files={"hook.pth": call_out})
    index.add_wheel("below", "1")
    index.add_wheel("old", "1")
    index.add_wheel("linked", "1", requires=[f"x @ {elsewhere.url}/x.tar.gz"])
    index.add_python_file("source", "source-1.tar.gz", tarred({"source-1/setup.py": call_out}))
    box = start(write_files(tmp_path, {"requirements.txt": "dep==1\nold", "a.py": ""}))

    patched, result = box.patched(files({"requirements.txt": "dep==2"}))
    assert (result.manifests, result.untested) == (["requirements.txt"], None)
    assert (box.output(SHOW), patched.output(f"{SHOW} 2>/dev/null")) == ("1\n", "2\n")
    assert [patched.run(f"python -c 'import {name}'").exit_code for name in ("below", "old")] == [0, 1]
    asked = len(index.requests)
    assert box.patched(files({"requirements.txt": "dep==2", "a.py": "x"}))[1].environment.key == result.environment.key
    assert len(index.requests) == asked

    for name, reason in (("linked", "comes from an address"), ("source", "no wheel for source")):
        assert reason in box.patched(files({"requirements.txt": f"dep==1\nold\n{name}"}))[1].untested
    assert elsewhere.requests == []


@pytest.mark.full
def test_only_the_versions_of_a_patched_lock_file_are_read(start, tmp_path, index, elsewhere):
    for version in "123":
        index.add_wheel("dep", version)
    public = "https://pypi.org/simple"
    repo = write_files(tmp_path, {"pyproject.toml": PROJECT, "uv.lock": LOCK.format("1", public), "a.py": ""})
    lock = LOCK.format("2", public) + f'wheels = [{{ url = "{elsewhere.url}/dep-2-py3-none-any.whl" }}]'
    patched, result = start(repo, setup="pip install dep==1").patched(files({"uv.lock": lock}))
    assert (patched.output(SHOW), result.untested, elsewhere.requests) == ("2\n", None, [])


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_npm_packages_follow_the_patch_and_get_no_way_out(start, tmp_path, index, elsewhere):
    scripts = {"postinstall": f"node -e \"http.get('{elsewhere.url}/called').on('error', () => 0)\"; touch built"}
    index.add_npm_package("dep", "1.0.0")
    index.add_npm_package("dep", "2.0.0", scripts=scripts)
    index.add_npm_package("dep", "3.0.0", dependencies={"x": f"{elsewhere.url}/x.tgz"})
    box = start(write_files(tmp_path, {"package.json": json.dumps({"dependencies": {"dep": "1.0.0"}})}))

    def with_version(version):
        return box.patched(files({"package.json": json.dumps({"dependencies": {"dep": version}, "scripts": scripts})}))

    patched, result = with_version("2.0.0")
    assert (patched.output("node -p 'require(`dep`).v'; ls node_modules/dep/built"), result.untested) == (
        "2.0.0\nnode_modules/dep/built\n",
        None,
    )
    assert "not from the registry" in with_version("3.0.0")[1].untested
    assert elsewhere.requests == []
