"""Nothing that the model moved is lost, and whatever is left out of a patch is named."""

import random
import tracemalloc

import pytest

from ctxagent.agent import Delivery, resume
from ctxagent.store import InputError, load_config
from support.actions import CALC, CHECK, FROM_ISSUE, bash, cite, edit, fix, submit, view
from support.repos import git, make_repo, read_tree, write_files
from support.servers import ModelServer

IMAGE = random.Random(0).randbytes(2 << 20)
APPLY = Delivery(apply=True)


@pytest.fixture
def assets(repo):
    return write_files(repo, {"assets/logo.png": IMAGE, "assets/twin.png": IMAGE, "assets/empty": ""})


@pytest.mark.parametrize(
    ("commands", "folder"),
    [
        (["mv assets static"], "static"),
        (["mkdir static; git mv assets/* static"], "static"),
        (["cp -r assets static", "touch static/empty", "rm -r assets"], "static"),
        (["mv assets middle", "mv middle static"], "static"),
        (["mkdir build; mv assets build"], "build/assets"),
        (["mv assets static", "git stash -uq", "git stash pop -q"], "static"),
    ],
)
def test_a_move_is_a_move_at_any_size(run, assets, commands, folder):
    expected = {path.replace("assets", folder): data for path, data in read_tree(assets).items()}
    solved = run(*(bash(command, FROM_ISSUE) for command in commands), delivery=APPLY, agent={"evidence": "warn"})
    assert read_tree(assets) == expected and not (assets / "assets").exists()
    assert solved.result.left_out == [] and len(solved.patch) < 1000


def test_a_move_through_tmp(run, assets):
    run(bash("mv assets/logo.png /tmp", FROM_ISSUE), bash("mv /tmp/logo.png .", FROM_ISSUE), delivery=APPLY)
    assert (assets / "logo.png").read_bytes() == IMAGE and not (assets / "assets/logo.png").exists()


@pytest.mark.full
def test_a_move_past_every_limit_is_proven_resumed_and_applied_without_being_held(run, repo):
    write_files(repo, {f"data/{number}.txt": f"{number}\n" for number in range(1100)})
    with (repo / "data/huge.bin").open("wb") as file:
        file.truncate(100 << 20)
    tracemalloc.start()
    out = run(bash("mv data moved", FROM_ISSUE), agent={"max_steps": 1}).result.out
    check = "python -c \"import os; assert os.path.getsize('moved/huge.bin') == 100 << 20\""
    with ModelServer([bash(check), submit("o2")]) as model:
        result = resume(out, config=load_config(overrides={"model": {"base_url": model.url}}), delivery=APPLY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.status, result.applied, len(list((repo / "moved").iterdir()))) == ("proven", True, 1101)
    assert (repo / "moved/huge.bin").stat().st_size == 100 << 20 > peak


def test_a_large_file_can_be_moved_and_then_changed(run, repo):
    write_files(repo, {"big.csv": "a,b\n" * 500_000})
    run(bash("mv big.csv data.csv", FROM_ISSUE), bash("echo c,d >> data.csv", FROM_ISSUE), delivery=APPLY)
    assert (repo / "data.csv").read_text() == "a,b\n" * 500_000 + "c,d\n" and not (repo / "big.csv").exists()


@pytest.mark.parametrize("command", ["mv assets static; echo more >> static/logo.png", "gzip calc.py"])
def test_half_of_a_move_is_never_kept(run, assets, command):
    solved = run(view(), bash(command, FROM_ISSUE), bash("git status --short"))
    assert "move in one call and change in the next" in solved.replies["o2"].text
    assert (solved.patch, solved.replies["o3"].shown_output) == ("", "exit code 0")


@pytest.mark.parametrize(
    "commands",
    [
        ["mkdir build; mv calc.py build; echo more >> build/calc.py"],
        ["mv calc.py calc.log; echo more >> calc.log"],
        ["cp assets/logo.png .; echo more >> logo.png", "rm assets/logo.png"],
    ],
)
def test_a_file_is_not_deleted_beside_a_changed_copy_that_the_patch_lacks(run, assets, commands):
    solved = run(view(), *(bash(command, FROM_ISSUE) for command in commands))
    assert "looks like a changed copy" in solved.replies[f"o{len(commands) + 1}"].text and solved.patch == ""


def test_a_backup_is_in_the_patch_only_while_its_original_is_missing(run):
    moved = [view(), bash("mv calc.py calc.py.bak", FROM_ISSUE)]
    assert run(*moved).patched_files == ["calc.py", "calc.py.bak"]
    assert run(*moved, bash("sed 's/a - b/a + b/' calc.py.bak > calc.py", FROM_ISSUE)).patched_files == ["calc.py"]


def test_what_a_limit_keeps_out_is_told_at_once_and_listed(run):
    solved = run(
        bash(r"seq 300000 > big.txt; printf '\0' > blob", FROM_ISSUE),
        bash("mkdir many; for n in $(seq 1001); do echo $n > many/$n; done", FROM_ISSUE),
        bash("echo x > repro.py; echo y > gone.py; echo z > /tmp/z"),
        bash("rm gone.py"),
    )
    left_out = {file["path"]: file["code"] for file in solved.result.to_json()["left_out"]}
    (extra,) = (path for path in left_out if path.startswith("many/"))
    assert left_out == {"big.txt": "too_large", "blob": "binary", extra: "too_many", "repro.py": "scratch"}
    assert "at most 1 MB: big.txt" in solved.replies["o1"].text and f"8 MB: {extra}" in solved.replies["o2"].text
    assert len(solved.patched_files) == 1000 and solved.trajectory.end.left_out == solved.result.left_out


@pytest.mark.parametrize("key", ["placeholder", "k3y-0f-7he-5erver"])
def test_redaction_never_alters_a_patch(run, repo, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    first = run(view(), edit("calc.py", "a - b", f"a + b  # {key}", FROM_ISSUE), agent={"max_steps": 2}).result
    with ModelServer([bash(CHECK), submit("o3")]) as model:
        result = resume(first.out, config=load_config(overrides={"model": {"base_url": model.url}}))
    assert result.status == "proven" and result.patch == first.patch and key.encode() in result.patch


def test_the_model_cannot_write_back_the_word_that_hid_a_secret(run, tmp_path):
    repo = make_repo(tmp_path / "tokens", {"a.py": f"TOKEN = 'ghp_{'a1B2' * 9}'\nx = 1\n"})
    retype = bash("printf \"TOKEN = '[redacted]'\\nx = 2\\n\" > a.py", cite("o1", "x = 1"))
    solved = run(view("a.py"), retype, repo=repo, agent={"evidence": "warn"})
    assert "[redacted]" in solved.replies["o1"].text and "in place of a secret" in solved.replies["o2"].text
    assert solved.patch == ""


@pytest.mark.parametrize("name", ["patch.diff", "trajectory.jsonl"])
def test_out_never_moves_a_file_of_the_users(run, repo, name):
    before = read_tree(write_files(repo, {name: "mine\n"}))
    with pytest.raises(InputError, match=f"holds a {name} that no run wrote"):
        run(out=repo)
    assert read_tree(repo) == before


def test_out_never_moves_a_run_that_was_committed(run, repo):
    write_files(repo, {"earlier-1/notes.txt": "part of the project\n"})
    assert "part of the project" in run(bash("cat earlier-1/*"), out=repo).replies["o1"].text
    run(view(), fix(), out=repo)
    git(repo, "add", "patch.diff")
    with pytest.raises(InputError, match="that git tracks"):
        run(out=repo)
    assert (repo / "calc.py").read_text() == CALC


def test_memory_follows_the_changes(run, repo):
    def peak_after(edits):
        script = [edit("big.txt", f"line {n}:", f"LINE {n}:", cite("o1", "line 30: text")) for n in range(edits)]
        tracemalloc.start()
        solved = run(view("big.txt", 1, 100), *script)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert solved.patch.count("\n+LINE") == edits
        return peak

    write_files(repo, {"big.txt": "".join(f"line {n}: text {'x' * 200}\n" for n in range(2500))})
    few = peak_after(3)
    assert peak_after(15) - few < 4 * (repo / "big.txt").stat().st_size
