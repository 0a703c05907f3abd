"""Which of the model's scratch files a proof may use. The patch has to work without all others."""

import posixpath
import re

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.paths import is_code, is_test
from ctxagent.agent.proof.split import SplitPatch, text_of
from ctxagent.common import shell_text
from ctxagent.sandbox.files import File, parents, stem
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.trajectory import Proof

Scratch = dict[str, File]

_BUILD_FOLDER = re.compile(r"(^|/)(build|_build|dist|target|CMakeFiles)(/|$)")
# ELF, archives, Java classes, Mach-O and WebAssembly.
_COMPILED = (b"\x7fELF", b"!<arch>", b"\xca\xfe\xba\xbe", b"\xcf\xfa\xed\xfe", b"\0asm")
_IMPORT_LINE = re.compile(r"^\s*(from|import|#\s*include|use|mod|source|require\w*|load)\b|(require|import\w*)\s*\(")
_IMPORTED = re.compile(r"(?:\b(?:from|import|require|mod|unittest|java|make)\b|\s-m\b)[\s('\"]*([\w./, -]+)")


def scratch_before(gate: Gate, source: str) -> Scratch:
    """The scratch as it stood when the call of the reply `source` began, without build output."""
    tracker, replies = gate.tracker, gate.replies.values()
    typed = {posixpath.basename(reply.path) for reply in replies if reply.tool == "edit" and reply.path}
    typed = typed.union(*(shell_text.typed_files(reply.command) for reply in replies if reply.command))
    patched = {change.path for change in tracker.patch()}
    return {
        path: version.file
        for path, version in tracker.files(int(source.removeprefix("o")) - 1).items()
        if version.file and not version.file.unread and path not in patched and path not in tracker.snapshot
        if posixpath.basename(path) in typed or not _is_build_output(path, version.file)
    }


def proofs_own(scratch: Scratch, command: str, patch: SplitPatch) -> Scratch:
    """The scratch that the proof reaches by name and the fix does not."""
    snapshot = patch.snapshot
    tests = [text_of(patch.changes[path].after) for path in patch.paths("test") if path not in patch.paths("fix")]
    reached = _reach("\n".join([command, *tests]), scratch, snapshot)
    added = [line for path in patch.written for line in patch.added_lines(path)]
    whole = [line for file in patch.written.values() for line in text_of(file).split("\n")]
    scripts = shell_text.scripts_run(command)

    def is_own(path: str) -> bool:
        if posixpath.basename(path) in scripts or is_test(path):
            return not _is_used_by(added, path, snapshot)
        return not is_in_project_folder(path, snapshot) and not _is_used_by(whole, path, snapshot)

    return {path: file for path, file in scratch.items() if (path in reached or path[0] == "/") and is_own(path)}


def files_of_proof(gate: Gate, proof: Proof) -> tuple[Scratch, SplitPatch]:
    """Work out again which scratch a run's proof had, and how its patch was split."""
    patch = SplitPatch(gate.tracker.snapshot, gate.tracker.patch(), proof.check_files)
    return proofs_own(scratch_before(gate, proof.source), proof.command, patch), patch


def is_in_project_folder(path: str, snapshot: Snapshot) -> bool:
    """Whether a file lies among the project's own, where code may find it without ever naming it."""
    return any(folder in snapshot.folders for folder in parents(path))


def _is_build_output(path: str, file: File) -> bool:
    return file.read(0, 8).startswith(_COMPILED) or _BUILD_FOLDER.search(path) is not None


def _reach(text: str, scratch: Scratch, snapshot: Snapshot) -> set[str]:
    """Follow names from `text` through the scratch files. Test runners find their files unnamed."""
    reached: set[str] = set()
    while True:
        names = {name for word in shell_text.words(text) for name in word.split("/")}
        modules = set(re.findall(r"\w+", " ".join(_IMPORTED.findall(text))))
        found = [
            path
            for path in scratch.keys() - reached
            if is_test(path)
            or not (names | modules).isdisjoint([posixpath.basename(path), *_new_folders(path, snapshot)])
            or (is_code(path) and stem(path) in modules)
        ]
        if not found:
            return reached
        reached.update(found)
        text = "\n".join([text, *(text_of(scratch[path]) for path in found)])


def _new_folders(path: str, snapshot: Snapshot) -> list[str]:
    folders = [folder for folder in parents(path) if folder not in snapshot.folders and folder != "/tmp"]
    return [posixpath.basename(folder) for folder in folders]


def _is_used_by(lines: list[str], path: str, snapshot: Snapshot) -> bool:
    """Whether code names the file, or the new folder that it is in, in an import or as a path."""
    name = (_new_folders(path, snapshot) or [posixpath.basename(path)])[-1]
    imported = re.compile(rf"\b{re.escape(name.partition('.')[0] or name)}\b")
    as_path = re.compile(rf"""['"/]{re.escape(name)}['"/]""")
    return any(as_path.search(line) or (_IMPORT_LINE.search(line) and imported.search(line)) for line in lines)
