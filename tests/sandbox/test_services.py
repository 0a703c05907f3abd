"""Variables and services, in every kind of sandbox."""

import shutil

import pytest

from ctxagent.sandbox.environments.services import ServiceError
from support.repos import make_repo, processes_with

# It counts its visitors, and adds to a file of the project at each visit.
SERVER = """\
import os, socket, time
time.sleep(float(os.environ.get("DELAY", 0)))
open("/tmp/server.pid", "w").write(str(os.getuid()))
server, visits = socket.create_server(("127.0.0.1", int(os.environ["PORT"]))), 0
while True:
    with server.accept()[0] as visitor:
        visits += 1
        print("visited", file=open("greeting.txt", "a"))
        visitor.sendall(f"{open('greeting.txt').readline().strip()} {visits}".encode())
        if visits == 3:
            raise SystemExit("too many visitors")
"""
VISIT = "cat < /dev/tcp/127.0.0.1/$PORT"
POSTGRES = "initdb -A trust /tmp/pg && pg_ctl -D /tmp/pg -o '-k /tmp -F' start && createdb -h /tmp test"


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", {"server.py": SERVER, "greeting.txt": "hello\n"})


def test_variables_are_plain_text_that_set_up_does_not_get(start, repo):
    text = "$HOME `id` $(id) \"a\" 'b' \\ \n%s"
    variables = {"TEXT": text, "PORT": 5432, "DEBUG": True, "IFS": "x", "size": "9", "PATH": "/nowhere"}
    box = start(repo, variables=variables, setup='echo "[$TEXT]" > seen')
    assert box.output('printf "%s|" "$TEXT" "$PORT" "$DEBUG" "$size" "$(<seen)"') == f"{text}|5432|true|9|[]|"


def test_a_service_outlives_commands_starts_afresh_in_a_fork_and_cannot_change_the_tree(start, repo, kind):
    box = start(repo, services=["python3 server.py of-this-test"], variables={"PORT": "8123"})
    assert box.output(VISIT) == "hello 1"
    box.run("kill -KILL -1")
    assert box.output(f"{VISIT}; cat greeting.txt") == "hello 2hello\n" and box.changes() == []
    assert box.output("cat /tmp/server.pid") != "0"
    box.output("echo changed > greeting.txt")
    fork = box.fork()
    assert fork.output(VISIT) == "changed 1"
    assert box.output(VISIT) == "hello 3"
    assert "stopped with exit code 1. Its output ended:\ntoo many visitors" in box.run(f"sleep 1; {VISIT}").output
    fork.close()
    assert kind == "docker" or processes_with("of-this-test") == []


@pytest.mark.parametrize("kind", ["bubblewrap"])
@pytest.mark.parametrize(
    "service",
    [
        "DELAY=0.5 setsid python3 server.py &",
        f"python3 server.py & until {VISIT}; do sleep 0.1; done; sleep 0.7; echo loaded > greeting.txt",
    ],
    ids=["slow daemon", "loads data"],
)
def test_a_service_that_goes_into_the_background_is_ready_before_the_first_command(start, repo, service):
    box = start(repo, services=[service], variables={"PORT": "8123"})
    assert box.output(VISIT) == ("loaded 2" if "loaded" in service else "hello 1")


@pytest.mark.full
@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_worker_without_a_port_counts_as_ready_and_an_endless_start_does_not(start, repo):
    box = start(repo, services=["while true; do echo more >> greeting.txt; sleep 0.2; done"])
    assert box.output("cat greeting.txt") == "hello\n"
    with pytest.raises(ServiceError, match="still at work after 1 s"):
        start(repo, services=["while true; do :; done"], service_timeout=1)


def test_a_service_that_fails_says_why(start, repo):
    with pytest.raises(ServiceError, match=r"(?s)`echo no data; exit 3` exited with 3.*no data.*services=\[\]"):
        start(repo, services=["true", "echo no data; exit 3"])


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_service_that_a_change_broke_fails_the_command_and_not_the_run(start, repo):
    box = start(repo, services=["grep hello greeting.txt"])
    box.output("rm greeting.txt")
    assert "exited with 2" in box.fork().run("false").output


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("initdb"), reason="needs PostgreSQL's programs on PATH")
@pytest.mark.parametrize("kind", ["bubblewrap"])
@pytest.mark.parametrize("ending", ["", " && pg_ctl -D /tmp/pg stop && exec postgres -D /tmp/pg -k /tmp -F"])
def test_postgresql_keeps_its_data_for_one_sandbox(start, repo, ending):
    box = start(repo, services=[POSTGRES + ending], variables={"URL": "postgresql://localhost/test"})
    box.output("psql $URL -c 'create table kept (n int)'")
    assert box.output("psql -h /tmp test -Atc 'select count(*) from kept'") == "0\n" and box.changes() == []
    assert "does not exist" in box.fork().run("psql $URL -c 'table kept'").output
