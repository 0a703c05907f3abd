"""What a turn is taken to have changed, and when the agent is held. The repositories are real, and no test is run."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.hooks import baseline
from ctxagent.agent.hooks.agents import AGENTS
from ctxagent.agent.hooks.turn_change import read_turn
from ctxagent.agent.hooks.turns import FEEDBACK_OPENING, Feedback, answer_event
from ctxagent.store import SandboxError
from support.changes import change
from support.command import ctxagent
from support.fuzzing import damaged_json
from support.repos import commit, git, make_repo, read_tree, write_files

FAILS, PASSES = Feedback("unproven", "It broke.", "Mend it."), Feedback("checked", "All is well.", "")
PRIVATE_KEY = "-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEpAIBAAKCAQEA7x" * 4 + "\n-----END RSA PRIVATE KEY-----\n"


class Session:
    """Sends an agent's events. `changes`, `base` and `notes` are those of the last check."""

    def __init__(self, folder, agent="claude", verdict=PASSES):
        self.folder, self.agent, self.verdict, self.name = folder, AGENTS[agent], verdict, str(folder)
        self.checks, self.changes = 0, None

    def prompt(self, text=None):
        assert self.send(self.agent.prompt_event, prompt=text) == {}
        return self

    def stop(self, rounds=3):
        return self.send(self.agent.stop_event, rounds)

    def send(self, name, rounds=3, **more):
        event = {"hook_event_name": name, "session_id": self.name, "cwd": str(self.folder), **more}
        return answer_event(self.agent, json.dumps(event).encode(), rounds, self._check)

    def _check(self, turn):
        self.checks += 1
        with contextlib.ExitStack() as stack:
            found = read_turn(turn, stack, [], [])
            self.changes = {c.path: tuple(file and file.data for file in (c.before, c.after)) for c in found.changes}
            self.base, self.notes = read_tree(found.base.root), found.notes
        if isinstance(self.verdict, Exception):
            raise self.verdict
        return self.verdict if self.changes else None


@pytest.fixture
def project(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z")
        repo = make_repo(tmp_path / "project", {"a": "1", "b": "1", "c": "1", "sub/d e": "1", ".gitignore": "*.log"})
        git(repo, "checkout", "-qb", "topic")
        commit(repo, "Someone else's", {"c": "theirs"})
        git(repo, "checkout", "-q", "main")
    return repo


@pytest.fixture
def dirty(project):
    return change(project, {"a": "mine", "b": None, "notes\n\udcff": "mine"})


@pytest.mark.parametrize(
    "turn",
    [
        lambda repo: None,
        lambda repo: write_files(repo, {"run.log": "x", "__pycache__/a.pyc": "x", "node_modules/x/y.js": "x"}),
        lambda repo: write_files(repo, {"a": "mine"}),
        lambda repo: git(repo, "add", "-A"),
        lambda repo: commit(repo, "The user's work", {}),
    ],
)
def test_a_turn_that_changed_nothing_in_a_dirty_tree_is_not_checked(dirty, turn):
    session = Session(dirty).prompt()
    turn(dirty)
    assert (session.stop(), session.checks) == ({}, 0)


def test_such_a_turn_loads_nothing_slow_and_leaves_the_repository_alone(dirty, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    ctxagent("hook", "install", "codex")
    [group] = json.loads((tmp_path / "hooks.json").read_text())["hooks"]["Stop"]
    _, *arguments = shlex.split(group["hooks"][0]["command"].partition(" || ")[0])
    (dirty / "c").touch()
    before = {path: path.read_bytes() for path in dirty.rglob("*") if path.is_file()}
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from ctxagent.cli.app import main; main()"
    for name in ("UserPromptSubmit", "Stop"):
        event = json.dumps({"hook_event_name": name, "cwd": str(dirty)})
        command = [sys.executable, "-c", code, *arguments]
        answer, *modules = subprocess.check_output(command, input=event, text=True).split()
        assert answer == "{}" and {"pydantic", "asyncio", "httpx", "pathspec", "rich"}.isdisjoint(modules)
    assert {path: path.read_bytes() for path in dirty.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("commits", [False, True])
def test_the_base_is_the_users_tree_and_the_change_is_the_agents_alone(dirty, commits):
    before, session = read_tree(dirty), Session(dirty / "sub").prompt()
    change(dirty, {"a": "1", "b": "back", "c": None, "new": "x"})
    if commits:
        commit(dirty, "The agent's", {})
    assert session.stop() == {"systemMessage": "ctxagent: checked.\nAll is well."}
    assert session.changes == {"a": (b"mine", b"1"), "b": (None, b"back"), "c": (b"1", None), "new": (None, b"x")}
    assert session.base == before


def test_what_the_user_edits_between_turns_is_not_the_agents(project):
    session = Session(project).prompt()
    session.stop()
    change(project, {"a": "mine"})
    change(session.prompt().folder, {"b": "2"})
    session.stop()
    assert list(session.changes) == ["b"] and session.stop() == {} and session.checks == 1


def test_an_interrupted_turn_is_checked_with_the_next(project):
    session = Session(project).prompt()
    change(project, {"a": "2"})
    assert session.prompt().stop() and list(session.changes) == ["a"]


def test_what_a_checkout_brings_is_not_the_agents(project):
    session = Session(change(project, {"a": "mine"})).prompt()
    git(project, "checkout", "-q", "topic")
    change(project, {"b": "2"})
    session.stop()
    assert list(session.changes) == ["b"] and (session.base["a"], session.base["c"]) == (b"mine", b"theirs")


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize(
    ("move", "keeps_commits", "brings"),
    [
        ("merge -q --no-edit --autostash up", True, True),
        ("rebase -q --autostash up", True, True),
        ("commit -q --amend -m Reworded", True, False),
        ("reset -q --soft HEAD~1", True, False),
        ("checkout -q --merge up", False, True),
    ],
)
def test_the_users_work_stays_theirs_wherever_the_turn_moves(
    project, monkeypatch, move, keeps_commits, brings, is_committed
):
    def text(user=False, upstream=False, agent=False):
        return f"user {user}\n\n\nupstream {upstream}\n\n\nagent {agent}\n"

    with monkeypatch.context() as earlier:
        for day, branch, files in [
            (2, "main", {"f": text()}),
            (4, "up", {"f": text(upstream=True), "g": "theirs"}),
            (3, "main", {"f": text(user=is_committed), "h": "mine"}),
        ]:
            earlier.setenv("GIT_COMMITTER_DATE", f"2020-01-0{day}T00:00:00Z")
            git(project, "checkout", "-q", *(["-b"] if branch == "up" else []), branch)
            commit(project, "Earlier work", files)
    session = Session(change(project, {"f": text(user=True)})).prompt()
    git(project, *move.split())
    user = keeps_commits or not is_committed
    change(project, {"f": text(user, brings, agent=True)})
    session.stop()
    assert session.changes == {"f": (text(user, brings).encode(), text(user, brings, agent=True).encode())}


def test_a_prompt_after_an_interruption_has_all_its_rounds(project):
    session = Session(project, verdict=FAILS).prompt()
    change(project, {"a": "2"})
    assert "decision" in session.stop(rounds=1)
    assert "decision" in session.prompt("Try another way.").stop(rounds=1)
    assert "decision" not in session.prompt(f"{FEEDBACK_OPENING} Mend it.").stop(rounds=1)


def test_without_a_prompt_and_in_a_new_worktree_the_base_is_the_last_commit(project):
    session = Session(change(project, {"a": "2"}))
    assert session.stop() and session.changes == {"a": (b"1", b"2")}
    git(session.prompt().folder, "worktree", "add", "-q", project / "trees/one")
    session.folder = change(project / "trees/one", {"b": "2"})
    assert session.stop() and session.changes == {"b": (b"1", b"2")}


def test_a_folder_with_its_own_settings_is_the_project(project):
    session = Session(change(project, {"sub/ctxagent.toml": "", "sub/d e": "mine"}) / "sub").prompt()
    change(project, {"a": "2", "sub/d e": "2"})
    assert session.stop() and session.changes == {"d e": (b"mine", b"2")}


@pytest.mark.parametrize("commits", [False, True])
def test_an_edit_in_a_submodule_counts(project, tmp_path, commits):
    git(project, "submodule", "add", "-q", make_repo(tmp_path / "library", {"f": "1", "g": "1"}), "library")
    commit(project, "Add it", {})
    session = Session(change(project, {"library/f": "mine"})).prompt()
    change(project, {"library/g": "2"})
    if commits:
        commit(project / "library", "The agent's", {})
    assert session.stop() and session.changes == {"library/g": (b"1", b"2")}


def test_credentials_and_files_past_the_limit_are_left_out_and_named(project, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_COPIED_BYTES", 1000)
    session = Session(change(project, {"data": "x" * 1001, "deploy": PRIVATE_KEY})).prompt()
    change(project, {"data": "y", "deploy": None, "id_rsa": PRIVATE_KEY, "a": "2"})
    session.stop()
    assert list(session.changes) == ["a"] and "data, deploy, id_rsa" in session.notes[0]
    assert PRIVATE_KEY.encode() not in session.base.values()


@pytest.mark.parametrize(("agent", "refusal"), [("codex", "block"), ("gemini", "deny"), ("claude", "block")])
def test_the_agent_is_let_go_after_its_rounds_and_the_next_turn_has_its_own(project, agent, refusal):
    session = Session(project, agent, FAILS)
    for text in ("2", "3"):
        change(session.prompt().folder, {"a": text})
        for _ in range(2):
            assert session.stop(rounds=2).items() >= {"decision": refusal, "reason": "Mend it."}.items()
            session.prompt()  # As Gemini CLI does with the reason.
        said = "ctxagent: unproven. The agent was let go after 2 rounds.\nIt broke."
        assert session.stop(rounds=2) == {"systemMessage": said}
    assert session.checks == 2, "a tree that was refused is not checked again"


def test_an_agent_that_undoes_its_change_is_let_go(project):
    session = Session(project, verdict=FAILS).prompt()
    change(project, {"a": "2"})
    assert "decision" in session.stop()
    change(project, {"a": "1"})
    assert session.stop() == {"systemMessage": "ctxagent: the agent has undone its change."}


@pytest.mark.parametrize("error", [SandboxError("No sandbox\x1b[2J is available."), KeyError("available")])
def test_a_check_that_fails_says_so_and_lets_go(project, error):
    session = Session(project, verdict=error).prompt()
    change(project, {"a": "2"})
    [(field, said)] = session.stop().items()
    assert field == "systemMessage" and "no verdict" in said and "available" in said and "\x1b" not in said
    assert session.prompt().stop() == {}


@pytest.mark.parametrize(("initialised", "cause"), [(False, "no project's git repository"), (True, "has no commit")])
def test_a_folder_without_a_base_is_reported_once(tmp_path, initialised, cause):
    if initialised:
        git(tmp_path, "init", "-q")
    session = Session(tmp_path).prompt()
    assert cause in session.stop()["systemMessage"] and session.prompt().stop() == {}


def test_a_round_that_cannot_be_counted_holds_nobody(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(write_files(tmp_path, {"file": ""}) / "file"))
    assert list(Session(change(project, {"a": "2"}), verdict=FAILS).stop()) == ["systemMessage"]


@given(
    st.binary(max_size=20) | damaged_json({"hook_event_name": "Other", "cwd": "/", "session_id": "s"}).map(json.dumps)
)
def test_a_damaged_event_holds_nobody(event):
    answer = answer_event(AGENTS["claude"], event, 3, lambda turn: FAILS)
    assert not answer or (list(answer) == ["systemMessage"] and "hook install" in answer["systemMessage"])
