"""A checkout ends as the proven tree merged with the user's changes, or as it was."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from ctxagent.agent import Delivery
from ctxagent.agent.delivery import apply, transaction
from ctxagent.agent.delivery.apply import apply_command, apply_to, undo_unfinished
from ctxagent.agent.delivery.merge import Conflict
from ctxagent.common.events import ignore
from ctxagent.sandbox.files import EXECUTABLE, REGULAR, SYMLINK, Change, File, write_file
from ctxagent.sandbox.patch import make_patch
from ctxagent.store import CtxagentError, InputError
from support.actions import CALC, FROM_ISSUE, WHOLE_FIX, bash, cite, edit, view
from support.command import ctxagent
from support.repos import git, make_repo, write_files

FIXED = CALC.replace("a - b", "a + b")
NAMES = ["a.py", "b c", 'q"é', os.fsdecode(b"caf\xe9"), "-x", "new\nline", "d", "d/x", "d/e/y", "f", "f/z"]
WRITES = [(os, "rename"), (os, "mkdir"), (os, "chmod"), (os, "fsync"), (apply, "write_file")]


def state(folder):
    """Every entry, with its permissions."""
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def lay(folder, tree):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path, file in tree.items():
        write_file(folder / path, file)
    return folder


def patch_between(before, after):
    paths = sorted(path for path in before | after if before.get(path) != after.get(path))
    return make_patch([Change(path, before.get(path), after.get(path)) for path in paths])


def fits(path, tree):
    return not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in tree)


def random_file(rng):
    text = "".join(f"{rng.random()}{rng.choice(['', chr(13)])}\n" for _ in range(12)).encode()
    return rng.choice(
        [File(text), File(text), File(text, EXECUTABLE), File(text[:9].strip(), SYMLINK), File(b"\0" + text * 5000)]
    )


def with_line(file, number, text):
    lines = file.data.split(b"\n")
    return File(b"\n".join([*lines[:number], text, *lines[number + 1 :]]), file.mode)


def random_case(rng):
    """The base, the proven tree, the user's tree, and their merge, which is None if the user's change collides."""
    base = {}
    for path in rng.sample(NAMES, 7):
        if fits(path, base):
            base[path] = random_file(rng)
    proven, users, merged, collides = dict(base), dict(base), dict(base), False
    for path, file in base.items():
        is_text = file.mode != SYMLINK and file.is_text
        model = rng.choice(["keep", "move", "delete", "replace", *(["edit", "edit", "chmod"] if is_text else [])])
        user = rng.choice([None] * 6 + [9, 9, 2]) if is_text else None
        if user:
            users[path] = merged[path] = with_line(file, user, b"the user's")
        if model in ("move", "delete"):
            del proven[path]
            theirs = merged.pop(path)
            free = [name for name in NAMES if name not in base and fits(name, proven)]
            if model == "move" and free:
                proven[target := rng.choice(free)], merged[target] = file, theirs
            else:
                collides |= bool(user)
        elif model == "replace":
            proven[path] = merged[path] = random_file(rng)
            collides |= bool(user)
        elif model == "edit":
            proven[path], merged[path] = (with_line(each, 2, b"the model's") for each in (file, merged[path]))
            collides |= user == 2
        elif model == "chmod":
            mode = REGULAR if file.mode == EXECUTABLE else EXECUTABLE
            proven[path], merged[path] = file.with_mode(mode), merged[path].with_mode(mode)
    if free := [name for name in NAMES if name not in base and fits(name, proven)]:
        proven[free[0]] = merged[free[0]] = random_file(rng)
    if rng.random() < 0.25 and (made := [name for name in proven if name not in base and fits(name, users)]):
        users[rng.choice(made)], collides = random_file(rng), True
    return base, proven, users, None if collides else merged


@contextlib.contextmanager
def failing_at(number, failure):
    """Calls `failure` in place of the write with this number. The list that it yields is filled if that came."""
    counter, came = itertools.count(), []

    def guarded(write):
        def call(*arguments, **options):
            if next(counter) == number:
                came.append(write)
                failure()
            return write(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in WRITES:
            patch.setattr(module, name, guarded(getattr(module, name)))
        yield came


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def check_case(seed, tmp_path, attempt):
    """`attempt(number, work)` lets the write with that number fail, and returns whether there was one."""
    base, proven, users, merged = random_case(random.Random(seed))
    patch = patch_between(base, proven)
    untouched = state(lay(tmp_path / "checkout", users))
    right = [untouched] if merged is None else [untouched, state(lay(tmp_path / "expected", merged))]

    def work():
        with contextlib.suppress(CtxagentError, OSError):
            apply_to(tmp_path / "checkout", patch, lambda path: [base.get(path)])

    for number in itertools.count():
        has_failed = attempt(number, work)
        now = state(tmp_path / "checkout")
        assert now in right
        if not has_failed:
            assert now == right[-1]
            return
        if now != untouched:
            lay(tmp_path / "checkout", users)


@pytest.mark.parametrize("seed", range(16))
def test_random_changes_with_a_failure_at_each_write(seed, tmp_path):
    def attempt(number, work):
        with failing_at(number, disk_full) as came:
            work()
        return bool(came)

    check_case(seed, tmp_path, attempt)


@pytest.mark.parametrize(("seed", "guardian_dies_too"), [(1, False), (2, True), (5, True)])
def test_random_changes_with_a_kill_at_each_write(seed, guardian_dies_too, tmp_path):
    def attempt(number, work):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.dup2(writer, 2)  # The guardian inherits it, and so the pipe closes only when both have ended.
                if guardian_dies_too:
                    transaction._guarded = lambda *_: contextlib.nullcontext()
                with failing_at(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                    work()
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as errors:
            assert errors.read() == ""
        if guardian_dies_too:
            undo_unfinished(tmp_path / "checkout", ignore)
        return os.waitpid(child, 0)[1] != 0

    check_case(seed, tmp_path, attempt)


def test_work_done_after_a_crash_is_not_undone(tmp_path):
    folder = lay(tmp_path / "checkout", {"a": File(b"1\n"), "b": File(b"1\n")})
    (tmp_path / "patch").write_bytes(
        patch_between(dict.fromkeys("ab", File(b"1\n")), dict.fromkeys("ab", File(b"2\n")))
    )
    crash = """if True:
        import contextlib, os, pathlib, sys
        from ctxagent.agent.delivery import apply, transaction
        transaction._guarded, rename = lambda *_: contextlib.nullcontext(), os.rename
        os.rename = lambda old, new: os._exit(0) if str(new).endswith("checkout/b") else rename(old, new)
        apply.apply_to(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]).read_bytes(), lambda path: [])"""
    subprocess.run([sys.executable, "-c", crash, folder, tmp_path / "patch"], check=True)
    (folder / "a").write_text("later work\n")
    with pytest.raises(InputError, match="has been changed since"):
        undo_unfinished(folder, ignore)
    (stage,) = folder.glob(".ctxagent-apply-*")
    assert (folder / "a").read_text() == "later work\n" and (stage / "old-0").read_text() == "1\n"
    shutil.rmtree(stage)
    undo_unfinished(folder, ignore)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_a_full_disk_leaves_the_checkout_as_it_was(run, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        repo = write_files(make_repo(disk / "repo", {"calc.py": CALC}), {"calc.py": CALC + "# uncommitted\n"})
        before = state(repo)
        grow = bash("seq 140000 >> calc.py; seq 140000 > more.txt", FROM_ISSUE)
        result = run(view(), grow, repo=repo, delivery=Delivery(apply=True)).result
        assert "No space left" in result.error and "clean" not in result.error and state(repo) == before
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_folder_with_an_ignored_file_is_not_turned_into_a_file(run, repo):
    before = state(write_files(repo, {"d/a.txt": "a\n", "d/kept.log": "mine\n"}))
    script = [view(), WHOLE_FIX[1], bash("mv d/a.txt a; rmdir d; mv a d", FROM_ISSUE)]
    assert "still holds d/kept.log" in run(*script, delivery=Delivery(apply=True)).result.error
    assert state(repo) == before


BODY = "".join(f"    step({number})\n" for number in range(7))
TWINS = f"def first():\n{BODY}\n\ndef second():\n{BODY}"


@pytest.mark.parametrize(
    ("meanwhile", "merges"),
    [
        (TWINS.replace("step(0)", "mine(0)", 1), True),
        (TWINS.replace("step(3)", "mine(3)", 1), False),
        (f"def second():\n{BODY}", False),
        (TWINS.replace("def second", f"def copy():\n{BODY}\n\ndef second"), None),
        (f"def before():\n{BODY}\n\n{TWINS}", None),
    ],
)
def test_a_hunk_never_slides_into_a_function_with_the_same_body(tmp_path, meanwhile, merges):
    def fixed(text):
        head, first, rest = text.partition("def first")
        return head + first + rest.replace("step(3)", "fixed(3)", 1)

    base, folder = File(TWINS.encode()), lay(tmp_path / "checkout", {"f": File(meanwhile.encode())})
    try:
        apply_to(folder, patch_between({"f": base}, {"f": File(fixed(TWINS).encode())}), lambda path: [base])
    except Conflict:
        assert not merges and (folder / "f").read_text() == meanwhile
    else:
        assert merges is not False and (folder / "f").read_text() == fixed(meanwhile)


def test_permissions_stay(run, repo):
    write_files(repo, {"private/key.txt": "k\n", "run.sh": "echo\n"})
    for path, permissions in {"calc.py": 0o600, "private": 0o700, "private/key.txt": 0o400, "run.sh": 0o640}.items():
        (repo / path).chmod(permissions)
    run(*WHOLE_FIX[:2], bash("mv private hidden; chmod +x run.sh", FROM_ISSUE), delivery=Delivery(apply=True))
    found = [(repo / path).stat().st_mode & 0o777 for path in ("calc.py", "hidden", "hidden/key.txt", "run.sh")]
    assert found == [0o600, 0o700, 0o400, 0o750] and (repo / "calc.py").read_text() == FIXED


def test_a_private_file_that_is_renamed_and_changed_stays_private(run, repo):
    (repo / "calc.py").chmod(0o600)
    run(view(), bash("mv calc.py sums.py; echo '# more' >> sums.py", FROM_ISSUE), delivery=Delivery(apply=True))
    assert (repo / "sums.py").stat().st_mode & 0o777 == 0o600


def test_a_move_never_replaces_a_file_that_the_run_did_not_see(run, repo):
    before = state(write_files(repo, {".env.example": "A=\n", ".env": "A=mine\n"}))
    result = run(bash("mv .env.example .env", FROM_ISSUE), delivery=Delivery(apply=True)).result
    assert "which exists already" in result.error and state(repo) == before


def test_two_empty_files_are_not_taken_for_a_move(tmp_path):
    folder = lay(tmp_path / "checkout", {"__init__.py": File(b"mine\n")})
    with pytest.raises(Conflict, match=r"deletes __init__\.py"):
        apply_to(folder, patch_between({"__init__.py": File(b"")}, {".nojekyll": File(b"")}), lambda path: [File(b"")])


def test_nothing_is_written_through_a_link_or_outside_the_project(tmp_path):
    folder = lay(tmp_path / "checkout", {"d": File(os.fsencode(tmp_path), SYMLINK), "a": File(b"a\n")})
    move = patch_between({"a": File(b"a\n")}, {"d/a": File(b"a\n")})
    for patch in (move, move.replace(b"d/a", b"../a"), move.replace(b"d/a", b".git/a")):
        with pytest.raises(InputError):
            apply_to(folder, patch, lambda path: [])
    assert (folder / "a").exists() and not (tmp_path / "a").exists()


@pytest.mark.parametrize("cache_is_gone", [False, True])
def test_the_printed_command_does_what_apply_does(run, tmp_path, cache_is_gone):
    repo = make_repo(tmp_path / "filtered", {"calc.py": CALC, ".gitattributes": "*.py filter=rot13"})
    for name in ("filter.rot13.clean", "filter.rot13.smudge"):
        git(repo, "config", name, "tr a-z n-za-m")
    git(repo, "config", "apply.whitespace", "fix")
    git(repo, "add", "--renormalize", ".")
    git(repo, "commit", "--quiet", "--message=Filter")
    result = run(view(), edit("calc.py", "a - b", "a + b  ", cite("o1", "return a - b")), repo=repo).result
    write_files(repo, {"calc.py": CALC + "# later\n"})
    if cache_is_gone:
        shutil.rmtree(f"{os.environ['CTXAGENT_HOME']}/cache/snapshots")
    done = subprocess.run(apply_command(result), shell=True, check=True, capture_output=True, text=True)
    assert (repo / "calc.py").read_text() == CALC.replace("a - b", "a + b  ") + "# later\n"
    assert "Merged with your own changes to calc.py" in done.stderr


def test_apply_refuses_an_altered_patch_and_a_conflict(run, repo):
    out = run(*WHOLE_FIX).result.out
    write_files(repo, {"calc.py": CALC.replace("a - b", "a * b")})
    assert "is as it was" in ctxagent("apply", out).stderr
    (out / "patch.diff").write_text("other")
    refused = ctxagent("apply", out)
    assert refused.returncode == 2 and "not the patch that the run made" in refused.stderr
