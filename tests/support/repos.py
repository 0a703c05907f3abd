"""Making repositories and looking at them."""

import os
import subprocess
from pathlib import Path


def git(repo, *arguments, stdin=None):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    done = subprocess.run(["git", "-C", repo, *identity, *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


def git_in(snapshot, *arguments):
    """Run git on a snapshot's files, with the `.git` that its sandboxes get."""
    return git(snapshot.root, f"--git-dir={snapshot.git.start().result().folder}", "--work-tree=.", *arguments)


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_repo(folder, files):
    write_files(folder, files)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=First")
    return folder


def commit(repo, message, files):
    git(write_files(repo, files), "add", "--all")
    git(repo, "commit", "--quiet", f"--message={message}")


def read_tree(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if ".git" not in path.relative_to(folder).parts and (path.is_symlink() or path.is_file())
    }


def processes_with(word):
    found = []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [cmdline.parent.name] if word.encode() in cmdline.read_bytes() else []
        except OSError:
            continue
    return found
