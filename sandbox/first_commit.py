"""Making a folder a git repository of one commit."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from ctxagent.sandbox.files import SYMLINK, git_mode
from ctxagent.sandbox.git import private_git, quoted_path
from ctxagent.sandbox.ignore import ALWAYS_IGNORED

_MESSAGE = b"The repository as the issue found it"
_CHUNK_BYTES = 1 << 20


def commit_files(tree: Path, paths: Iterable[str]) -> str:
    """Commit the files, and return the tree's id. Git packs each one while the next is being made."""
    private_git(tree, "init", "--quiet", "--template=", "--initial-branch=main")
    (tree / ".git/info").mkdir()
    # Git must give back exactly these bytes, whatever the project's .gitattributes say.
    (tree / ".git/info/attributes").write_text("* -text -filter -ident -working-tree-encoding\n")
    (tree / ".git/info/exclude").write_text("\n".join(ALWAYS_IGNORED) + "\n")
    with (tree / ".git/config").open("a") as config:
        # Inodes and change times differ in a sandbox, which would make git read every file again.
        config.write("[core]\ncheckStat = minimal\ntrustctime = false\nlogAllRefUpdates = false\n")
        config.write("[user]\nname = agent\nemail = agent@localhost\n[gc]\nauto = 0\n[maintenance]\nauto = false\n")
    # `git add` takes twice the time, and writes a file for each folder.
    importing = ("fast-import", "--quiet", "--depth=0", "--date-format=now")
    private_git(tree, "-c", "core.compression=0", *importing, stdin=_import_stream(str(tree), paths))
    _write_index(tree)
    return private_git(tree, "rev-parse", "HEAD^{tree}").decode().strip()


def files_under(tree: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(tree):
        folders[:] = [name for name in folders if name != ".git"]
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        yield from (f"{parent}/{name}".removeprefix(f"{tree}/") for name in files + links if name != ".git")


def _import_stream(tree: str, paths: Iterable[str]) -> Iterator[bytes]:
    yield b"commit refs/heads/main\ncommitter ctxagent <ctxagent@localhost> now\n"
    yield b"data %d\n%s\n" % (len(_MESSAGE), _MESSAGE)
    for path in paths:
        status = os.lstat(place := f"{tree}/{path}")
        if not (mode := git_mode(status.st_mode)):
            continue
        yield b"M %o inline %s\ndata %d\n" % (mode, quoted_path(path), status.st_size)
        if mode == SYMLINK:
            yield os.fsencode(os.readlink(place))
            continue
        with open(place, "rb", buffering=0) as file:
            while chunk := file.read(min(status.st_size, _CHUNK_BYTES)):
                yield chunk


def _write_index(tree: Path) -> None:
    """In version 2 of gitformat-index. Git records a file's size and time only by hashing it a second time."""
    rows = private_git(tree, "ls-tree", "-rz", "HEAD").split(b"\0")[:-1]
    parts, root = [struct.pack(">4sII", b"DIRC", 2, len(rows))], os.fsencode(tree)
    for row in rows:
        head, _, path = row.partition(b"\t")
        mode, _, blob = head.decode().split()
        status = os.lstat(root + b"/" + path)
        times = (*divmod(status.st_ctime_ns, 10**9), *divmod(status.st_mtime_ns, 10**9))
        numbers = (*times, status.st_dev, status.st_ino, int(mode, 8), status.st_uid, status.st_gid, status.st_size)
        fields = (*(number & 0xFFFFFFFF for number in numbers), bytes.fromhex(blob), min(len(path), 0xFFF))
        entry = struct.pack(">10I20sH", *fields) + path
        parts.append(entry + bytes(8 - len(entry) % 8))
    index = b"".join(parts)
    (tree / ".git/index").write_bytes(index + hashlib.sha1(index, usedforsecurity=False).digest())
    private_git(tree, "read-tree", "--reset", "HEAD")  # Git checks the file, keeps those times, and adds its trees.
