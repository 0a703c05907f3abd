"""What every kind of sandbox must do."""

import os
import socket
import tracemalloc
import uuid

import pytest

from ctxagent.sandbox.environments.ecosystem import SetupStep
from ctxagent.sandbox.files import EXECUTABLE, FOLDER, SYMLINK, File
from ctxagent.store import SandboxError
from support.repos import commit, git, make_repo, read_tree, write_files

FILES = {
    "a.txt": "one\n",
    "pkg/b.txt": "two\n",
    "pkg/deep/c.txt": "three\n",
    "odd name [é].txt": "four\n",
    ".gitignore": "*.log\n",
}
STATE = "find . /tmp -name .git -prune -o -printf '%p %y %l\\n' -type f -exec cat {} ';' -perm -u+x -print | sort"


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", FILES)


def changed(box):
    return {change.path: change.after for change in box.changes() if change.before != change.after}


def test_a_command_runs_in_the_repository_with_both_streams_and_its_exit_code(start, repo):
    box = start(repo)
    outcome = box.run("pwd; cat a.txt; echo oops > /dev/stderr; cat; exit 7")
    assert (outcome.exit_code, outcome.output, outcome.limit) == (7, "/testbed\none\noops\n", None)
    assert box.output(r"printf '\377\376\000'") == "\ufffd" * 3
    box.run("cd pkg; export LEFT=1; echo kept > /tmp/note")
    assert box.output('echo "$PWD:$LEFT"; cat /tmp/note') == "/testbed:\nkept\n"


def test_the_time_limit_keeps_the_output_so_far_and_leaves_no_process(start, repo):
    box = start(repo)
    looping = box.run("while true; do echo .; sleep 1; done", timeout=2)
    assert (looping.limit, looping.exit_code, looping.output[:2]) == ("time", 124, ".\n")
    assert box.run("sleep 30; true", timeout=1).limit == "time"
    assert box.run("setsid sleep 30 & (trap '' TERM HUP; sleep 30) &", timeout=10).limit is None
    assert box.run("grep -l '^slee[p]' /proc/[0-9]*/cmdline").output == ""


def test_endless_output_shows_its_head_and_tail_in_flat_memory(start, repo):
    box = start(repo)
    tracemalloc.start()
    endless = box.run("yes", timeout=2, max_output=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert endless.limit == "time" and "bytes left out" in endless.output and len(endless.output) < 1100
    assert peak < 8 << 20
    lines = box.run("seq 100000", max_output=1000).output.splitlines()
    kept = sum(len(line) + 1 for line in lines if line.isdigit())
    assert (lines[0], lines[-1]) == ("1", "100000")
    assert f"[... {588_895 - kept:,} bytes left out ...]" in lines


def test_the_sandbox_survives_commands_that_kill_or_garble(start, repo):
    box = start(repo)
    for command in ("kill -KILL -1", "kill -TERM 1; kill -INT 1; kill -HUP 1", "kill 0", "kill $PPID", "exec 1>&-"):
        box.run(command)
        assert box.output("echo alive") == "alive\n", command
    assert box.run("kill -STOP -1; kill -STOP $$", timeout=2).limit == "time"
    assert box.output("cat a.txt") == "one\n"


def test_commands_get_no_network_credentials_or_capabilities(start, repo, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-must-stay-outside")
    write_files(repo, {".env": "KEY=1", "debug.log": "x", "node_modules/m/index.js": "x", "untracked.txt": "u"})
    box = start(repo)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        assert box.run(f"echo > /dev/tcp/127.0.0.1/{listening.getsockname()[1]}").exit_code != 0
    assert box.output("tail -n +3 /proc/net/route | wc -l; grep -c eth /proc/net/dev || :") == "0\n0\n"
    assert "must-stay-outside" not in box.output("env; cat /proc/1/environ")
    assert box.output("grep CapEff /proc/self/status").split()[1] == "0" * 16
    assert box.run(f"ls {tmp_path}").exit_code != 0
    assert set(box.output("ls -A").split("\n")[:-1]) == {".git", "pkg", "untracked.txt"} | {
        f for f in FILES if "/" not in f
    }


def test_no_other_commit_is_reachable(start, repo):
    write_files(repo, {"a.txt": "the later fix\n"})
    git(repo, "commit", "-qam", "The later fix")
    git(repo, "tag", "v2")
    git(repo, "branch", "fixed")
    git(repo, "reset", "--hard", "HEAD~")
    box = start(repo, history=True)
    history = box.output(
        "git log --all -p; git reflog; git fsck --lost-found; git cat-file --batch-all-objects --batch"
    )
    assert "later fix" not in history and "three" in history
    assert box.output("git tag; git status --short; git rev-list --all --count") == "1\n"


def test_an_old_commit_can_be_looked_at_without_a_change_being_listed(start, repo):
    git(repo, "tag", "-am", "The first release", "v1")
    commit(repo, "Second", {"a.txt": "second\n", "new/n.txt": ""})
    box = start(repo, history=True, setup="git describe > version")
    assert box.output("cat version; git log") == git(repo, "describe") + git(repo, "log")
    git(repo, "update-ref", "-d", "refs/heads/main")
    git(repo, "gc", "--prune=now")
    assert box.output("git checkout -q v1; cat a.txt; echo s > scratch") == "one\n"
    assert list(changed(box)) == ["scratch"] and box.workspace.old_commit.way_back == "git checkout main"
    box.output("git checkout -q main; git checkout -q v1 -- a.txt")
    assert changed(box) == {"a.txt": File(b"one\n")} and box.workspace.old_commit is None


def test_changes_are_listed_once_and_undone_exactly(start, repo):
    box = start(repo)
    before = box.output(STATE)
    box.output(
        "echo more >> a.txt; rm pkg/b.txt; chmod +x odd*; mkdir new; echo n > new/n; ln -s /etc/passwd link;"
        "echo s > /tmp/s; touch pkg/deep/c.txt"
    )
    changes = box.changes()
    assert {change.path: change.after for change in changes if change.before != change.after} == {
        "a.txt": File(b"one\nmore\n"),
        "pkg/b.txt": None,
        "odd name [é].txt": File(b"four\n", EXECUTABLE),
        "new": FOLDER,
        "new/n": File(b"n\n"),
        "link": File(b"/etc/passwd", SYMLINK),
        "/tmp/s": File(b"s\n"),
    }
    assert box.changes() == []
    box.undo(changes)
    assert box.output(STATE) == before
    assert box.changes() == []
    assert read_tree(repo) == {name: text.encode() for name, text in FILES.items()}


@pytest.mark.parametrize(
    "command",
    [
        "rm -r pkg",
        "rm -r pkg; mkdir -p pkg/deep",
        "mv pkg moved",
        "rm -r pkg; echo file > pkg",
        "mv pkg /tmp/pkg; ln -s /tmp/pkg pkg",
    ],
)
def test_every_way_to_lose_a_folder_is_seen_and_undone(start, repo, command):
    box = start(repo)
    before = box.output(STATE)
    box.output(command)
    changes = box.changes()
    assert {change.path for change in changes if change.after is None} == {"pkg/b.txt", "pkg/deep/c.txt"}
    box.undo(changes)
    assert box.output(STATE) == before


def test_a_change_cannot_hide_behind_its_size_time_or_permissions(start, repo):
    box = start(repo)
    for text in ("111", "222", "333"):
        box.output(f"echo {text} > a.txt; touch -d 2001-01-01 a.txt")
        assert changed(box) == {"a.txt": File(f"{text}\n".encode())}
    box.output("echo hidden > pkg/b.txt; chmod 000 pkg/b.txt; chmod 555 pkg")
    changes = box.changes()
    assert [(change.path, change.after) for change in changes] == [("pkg/b.txt", File(b"hidden\n"))]
    box.undo(changes)
    assert box.output("cat pkg/b.txt") == "two\n"


def test_ignored_and_oversized_files_are_not_fetched(start, repo):
    box = start(repo)
    box.output("echo x > out.log; mkdir __pycache__; echo x > __pycache__/a.pyc; seq 400000 > big.txt; mkfifo pipe")
    assert changed(box) == {"big.txt": File(b"", unread=True)}


def test_a_fork_starts_from_the_same_files_and_then_goes_its_own_way(start, repo):
    box = start(repo)
    box.output("echo first > a.txt; rm pkg/b.txt; mkdir empty; echo s > /tmp/s")
    fork = box.fork()
    assert fork.output(STATE) == box.output(STATE)
    fork.output("echo second > a.txt")
    assert box.output("cat a.txt") == "first\n"
    assert list(changed(fork)) == ["a.txt"]
    assert len(changed(box)) == 4


def test_any_bytes_can_be_written_and_read(start, repo):
    box = start(repo)
    data = bytes(range(256)) * 2000
    name = os.fsdecode(b"new/-caf\xe9\n'$(x).bin")
    box.write({name: File(data)})
    assert box.open(name, 1 << 20).data == data
    assert [box.open(path, 100).kind for path in (name, "pkg", "nothing")] == ["large", "folder", "missing"]


def test_memory_is_limited(start, repo):
    box = start(repo, limits={"memory_mb": 100})
    hog = box.run("head -c 400M /dev/zero | tail -n 1 | (sleep 20; wc -c); exit ${PIPESTATUS[1]}")
    assert hog.exit_code == 137
    assert box.output("head -c 20M /dev/zero | tail -n 1 | wc -c") == f"{20 << 20}\n"


def test_processes_are_limited(start, repo):
    box = start(repo, limits={"max_processes": 30})
    outcome = box.run("for i in $(seq 60); do sleep 20 & done; sleep 3; echo all ran", timeout=15)
    assert outcome.limit == "processes" or "Resource temporarily unavailable" in outcome.output
    assert box.output("echo alive") == "alive\n"


def test_file_size_is_limited(start, repo):
    box = start(repo, limits={"max_file_mb": 2})
    assert box.run("head -c 5M /dev/zero > /tmp/big").exit_code != 0
    assert box.output("stat -c %s /tmp/big") == f"{2 << 20}\n"


def test_setup_runs_once_and_its_products_are_not_changes(start, repo):
    setup = f": {uuid.uuid4()}; date +%N > made; mkdir -p /env/bin; cp /bin/true /env/bin/tool; echo no > a.txt"
    first = start(repo, setup=setup, setup_inputs=["pkg/"])
    made = first.output("tool && cat made")
    assert first.output("cat a.txt") == "one\n"
    assert first.run("touch /env/bin/other").exit_code != 0
    first.output("echo more >> made")
    assert first.changes() == []

    write_files(repo, {"a.txt": "edited\n"})
    (repo / "odd name [é].txt").unlink()
    assert start(repo, setup=setup, setup_inputs=["pkg/"]).output("cat made a.txt; ! ls odd* 2>&-") == made + "edited\n"
    write_files(repo, {"pkg/b.txt": "an input changed\n"})
    assert start(repo, setup=setup, setup_inputs=["pkg/"]).output("cat made") != made


def test_what_setup_built_is_older_than_a_source_that_changed_since(start, repo):
    own = {"setup": f": {uuid.uuid4()}; cp a.c a.o; cp b.c b.o", "setup_inputs": []}
    start(write_files(repo, {"a.c": "first", "b.c": "same"}), **own)
    os.utime(write_files(repo, {"a.c": "later"}) / "a.c", (1, 1))
    box = start(repo, **own)
    assert box.output("cat a.o; [ a.c -nt a.o ] && [ b.c -ot b.o ]") == "first" and box.changes() == []


def test_setup_alone_gets_secrets_and_the_cache_keeps_none(start, repo, tmp_path, monkeypatch):
    certificate = write_files(tmp_path, {"ca.pem": "A CERTIFICATE\n"}) / "ca.pem"
    monkeypatch.setenv("DEPLOY_TOKEN", "token-of-the-user")
    monkeypatch.setenv("UNNAMED", "never-passed")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:index-password@index.example/simple")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    setup = 'echo "$DEPLOY_TOKEN $PIP_INDEX_URL [$UNNAMED]" | tee leaked ~/leaked; cat "$SSL_CERT_FILE" | wc -c > size'
    log = []
    box = start(repo, progress=log.append, setup=setup, secrets=["DEPLOY_TOKEN"])
    blanked = f"{'*' * 17} https://me:{'*' * 14}@index.example/simple []\n"
    assert box.output("cat leaked ~/leaked size") == blanked * 2 + "14\n"
    assert len(box.workspace.environment.warnings) == 2
    visible = box.output("env; ls -A /run/ctxagent 2>&- || :") + "\n".join(log)
    assert not any(word in visible for word in ("token-of-the-user", "index-password", "SSL_CERT_FILE", "variables"))


def test_an_extended_environment_is_a_copy_whose_offline_step_has_no_network(start, repo):
    own = {"setup": "mkdir -p /env; echo base > /env/log", "setup_inputs": []}
    box = start(repo, **own)
    offline = "cat a.txt new.txt >> /env/log; tail -n +3 /proc/net/route | wc -l >> /env/log; echo built > product"
    steps = [
        SetupStep("cat /tmp/given a.txt >> /env/log", {"/tmp/given": File(b"given\n")}, has_network=True),
        SetupStep(offline, {"a.txt": File(b"patched\n"), "new.txt": File(b"new\n"), "pkg/b.txt": None}, False),
    ]
    extended = box.extended(steps)
    assert extended.output("cat /env/log product").split() == ["base", "given", "one", "patched", "new", "0", "built"]
    assert extended.output("cat a.txt pkg/b.txt; ! ls new.txt 2>&-") == "one\ntwo\n"
    assert start(repo, **own).output("cat /env/log") == "base\n"


def test_a_failed_setup_says_why_and_is_not_cached(start, repo):
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"(?s)exited with 3.*--setup.*no such package"):
            start(repo, setup="echo no such package; exit 3")
