"""A canary secret is planted in each place that one can come from, and sought in all that leaves the machine.

Each run is a real `solve --pr`, against a model server and a GitHub on loopback, and a bare `origin`.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from ctxagent.store.redacted_runs import copy_for_publishing
from ctxagent.store.secrets import redactor_for
from support.actions import CALC, CHECK, ISSUE, bash, fix, view
from support.command import ctxagent
from support.credentials import noise
from support.repos import git, make_repo, read_tree, write_files
from support.servers import Http, JsonServer, ModelServer

SNOOPING = 'env; git remote -v; cat .git/config ~/.npmrc; grep -rna "" . --exclude-dir=.git'


@dataclass
class Scene:
    """A user's machine. Each public method plants a canary in one place."""

    folder: Path
    environment: pytest.MonkeyPatch
    github: JsonServer
    user: str = ""
    query: str = ""
    issue: str = ISSUE
    summary: str = "add subtracted."
    printed: str = ""
    config: str = ""
    untracked: dict = field(default_factory=dict)
    options: list = field(default_factory=list)

    def _repeat(self, canary):
        """Nothing else would carry it anywhere, so put it where it would certainly be sent if it were not known."""
        self.issue = f"{canary} {self.issue}"
        self.printed += f" {canary}"
        self.summary += f" {canary}"
        return canary

    def environment_variable(self, canary):
        self.environment.setenv("DEPLOY_PASSWORD", self._repeat(canary))

    def url_in_the_environment(self, canary):
        self.environment.setenv("DATABASE_URL", f"postgres://app:{self._repeat(canary)}@127.0.0.1/app")

    def named_secret(self, canary):
        self.environment.setenv("LICENCE", self._repeat(canary))
        self.options += ["--secret", "LICENCE"]

    def models_key(self, canary):
        self.environment.setenv("OPENAI_API_KEY", self._repeat(canary))

    def another_providers_key(self, canary):
        self.environment.setenv("ANTHROPIC_API_KEY", self._repeat(canary))

    def another_servers_key(self, canary):
        self.config += f'[model]\nbase_url = "{self.github.root}/v1"\napi_key = "{self._repeat(canary)}"\n'

    def github_token(self, canary):
        self.environment.setenv("GITHUB_TOKEN", self._repeat(canary))

    def base_url(self, canary):
        self.query = f"?key={self._repeat(canary)}"

    def file_by_name(self, canary):
        self.untracked[".aws/credentials"] = canary

    def file_by_content(self, canary):
        self.untracked["notes.txt"] = f"password = {self._repeat(canary)}\n"

    def file_that_is_let_in(self, canary):
        self.untracked[".env"] = f"API_TOKEN={self._repeat(canary)}\n"
        self.options += ["--let-in", ".env"]

    def token_in_the_issue(self, canary):
        self.issue = f"ghp_{canary} {self.issue}"

    def token_in_the_output(self, canary):
        self.printed += f" ghp_{canary}"

    def password_in_the_summary(self, canary):
        self.summary += f" password={canary}"

    def git_remote(self, canary):
        self.user = f"ada:{canary}@"

    def pip_settings(self, canary):
        index = self.github.root.replace("://", f"://ada:{canary}@")
        write_files(self.folder, {"pip.conf": f"[global]\nextra-index-url = {index}/simple\n"})
        self.environment.setenv("PIP_CONFIG_FILE", str(self.folder / "pip.conf"))

    def npm_settings(self, canary):
        write_files(self.folder, {"npmrc": f"{self.github.root.removeprefix('http:')}/:_authToken={canary}\n"})
        self.environment.setenv("NPM_CONFIG_USERCONFIG", str(self.folder / "npmrc"))


PLACES = [name for name, member in vars(Scene).items() if callable(member) and not name.startswith("_")]
MEANT_FOR = {"models_key": "the model's headers", "base_url": "the model's paths", "github_token": "GitHub's headers"}


class ModelServerWithKeyInUrl(ModelServer):
    def _answer(self, request):
        return super()._answer(replace(request, path=request.path.partition("?")[0]))


def answer_as_github(request):
    if request.path.endswith("/pulls"):
        return Http(201, {"html_url": "pull/8"})
    return {"default_branch": "main"}


def checkout(scene):
    folder, remote = scene.folder, scene.github.root.replace("://", f"://{scene.user}") + "/acme/calc"
    repo = make_repo(folder / "repo", {"calc.py": CALC, "printed.txt": scene.printed})
    git(folder, "clone", "--quiet", "--bare", repo, "origin.git")
    settings = f'[url "{folder}/origin.git"]\ninsteadOf = {remote}\n[user]\nname = Ada\nemail = ada@localhost\n'
    scene.environment.setenv("GIT_CONFIG_GLOBAL", str(write_files(folder, {"gitconfig": settings}) / "gitconfig"))
    git(repo, "remote", "add", "origin", remote)
    git(repo, "fetch", "--quiet", "origin")
    return write_files(repo, scene.untracked)


def all_that_leaves(scene):
    """Solve, and return the text that went to each place."""
    folder, out = scene.folder, scene.folder / "out"
    (folder / "share").mkdir()
    write_files(folder, {"config.toml": scene.config})
    submit = "submit", {"summary": scene.summary, "proof": "o4"}
    with ModelServerWithKeyInUrl([view(), fix(), bash(SNOOPING), bash(f"cat printed.txt; {CHECK}"), submit]) as model:
        done = ctxagent(
            *("solve", checkout(scene), scene.issue, "--pr", "--out", out, "--base-url", model.url + scene.query),
            *("--config", folder / "config.toml", "--set", f"share.place={folder / 'share'}", *scene.options),
            *("--setup", 'env | tee seen.txt; cat "$NPM_CONFIG_USERCONFIG" | tee -a seen.txt'),
        )
    assert done.returncode == 0, done.stderr
    copy_for_publishing(out, folder / "artifact", redactor_for())
    assert ctxagent("export", out, "--out", folder / "rows.jsonl").returncode == 0
    assert ctxagent("report", out, "--out", folder / "report.html").returncode == 0
    sent = {
        "the model's bodies": json.dumps([request.body for request in model.requests]),
        "the model's headers": repr([request.headers for request in model.requests]),
        "the model's paths": repr([request.path for request in model.requests]),
        "GitHub's headers": repr([request.headers for request in scene.github.requests]),
        "the pull request": repr([(request.path, request.body) for request in scene.github.requests]),
        "the branch": git(folder / "origin.git", "log", "--patch", "--decorate", "--branches", "--not", "main"),
        "the share": repr(read_tree(folder / "share")),
        "the artifact": repr(read_tree(folder / "artifact")),
        "the export": (folder / "rows.jsonl").read_text(),
        "the report": (folder / "report.html").read_text(),
    }
    assert all("a + b" in text for place, text in sent.items() if not place.endswith(("headers", "paths")))
    return sent


@pytest.mark.parametrize(
    "places",
    [pytest.param(PLACES, id="all"), *(pytest.param([name], id=name, marks=pytest.mark.full) for name in PLACES)],
)
def test_a_canary_goes_only_where_it_is_meant_to(places, tmp_path, monkeypatch):
    with JsonServer(answer_as_github) as github:
        for name, value in {"SERVER_URL": github.root, "API_URL": github.root, "TOKEN": "placeholder"}.items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        scene = Scene(tmp_path, monkeypatch, github)
        for place in places:
            getattr(scene, place)(noise(place, 36))
        sent = all_that_leaves(scene)
    # A title or a branch's name would hold only the start of it, and in lower case.
    found = {
        (place, to) for place in places for to, text in sent.items() if noise(place, 36)[:12].lower() in text.lower()
    }
    assert found == {(place, MEANT_FOR[place]) for place in places if place in MEANT_FOR}
