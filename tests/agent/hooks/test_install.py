import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.hooks.agents import AGENTS
from ctxagent.agent.hooks.install import install_hook, uninstall_hook
from ctxagent.agent.hooks.json_text import appended, removed, without_comments
from ctxagent.store import InputError
from support.command import ctxagent
from support.repos import make_repo, write_files

COMMAND = ["/opt/my tools/ctxagent", "hook", "run", "gemini"]
THEIRS = {"hooks": [{"type": "command", "command": "notify-send 'done // or not'"}]}
SETTINGS = {"theme": "café", "hooks": {"Stop": [THEIRS], "AfterAgent": [THEIRS], "Other": []}, "z": 1.50}
COMMENTED = """\
// My settings.
{
    "hooks": { /* "AfterAgent": [] */
        "AfterAgent": [
            {"hooks": []} // Not yet, [really].
        ]
    },
    "url": "http://localhost/*" // The proxy.
}
"""

_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\/*,:]} \n', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab/", max_size=2), inner, max_size=3),
    max_leaves=8,
)


def commands(file, event):
    groups = json.loads(without_comments(file.read_text()))["hooks"][event]
    return [entry["command"] for group in groups for entry in group["hooks"]]


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_installing_keeps_the_other_settings_and_is_undone_to_the_byte(tmp_path, agent, layout, line_end):
    saved = (json.dumps(SETTINGS, ensure_ascii=False, **layout) + "\n").replace("\n", line_end).encode()
    file = write_files(tmp_path, {"settings.json": saved}) / "settings.json"
    assert install_hook(agent, file, COMMAND, 100) and not install_hook(agent, file, COMMAND, 100)
    assert install_hook(agent, file, [*COMMAND, "--rounds=1"], 100)
    theirs, ours = commands(file, agent.stop_event)
    assert "notify-send" in theirs and "--rounds=1" in ours and commands(file, agent.prompt_event) == [ours]
    assert uninstall_hook(agent, file) and not uninstall_hook(agent, file)
    assert file.read_bytes() == saved


def test_comments_stay_where_the_agent_allows_them(tmp_path):
    file = write_files(tmp_path, {"settings.json": COMMENTED}) / "settings.json"
    install_hook(AGENTS["gemini"], file, COMMAND, 100)
    assert '{"hooks": []}, // Not yet, [really].\n' in file.read_text() and '"timeout": 160000' in file.read_text()
    uninstall_hook(AGENTS["gemini"], file)
    assert file.read_text() == COMMENTED


def test_a_hook_that_the_user_put_beside_ours_stays(tmp_path):
    install_hook(AGENTS["claude"], file := tmp_path / "settings.json", COMMAND, 100)
    file.write_text(appended(file.read_text(), ["hooks", "Stop", 0, "hooks"], THEIRS["hooks"][0]))
    uninstall_hook(AGENTS["claude"], file)
    assert json.loads(file.read_text()) == {"hooks": {"Stop": [THEIRS]}}


@pytest.mark.parametrize("saved", [b"", b"\n\n", b'\xef\xbb\xbf{"a": 1}', '{"a": 1}'.encode("utf-16"), b"// None.\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    file = write_files(tmp_path, {"settings.json": saved}) / "settings.json"
    assert install_hook(AGENTS["gemini"], file, COMMAND, 100) and len(commands(file, "AfterAgent")) == 1


@pytest.mark.parametrize(
    "saved", [b'{"a": 1,}', b"[]", b'{"hooks": []}', b'{"hooks": {"Stop": {}}}', b"{} // x", b"\xff{}", b"[" * 9999]
)
def test_a_damaged_file_is_refused_and_left_alone(tmp_path, saved):
    file = write_files(tmp_path, {"settings.json": saved}) / "settings.json"
    with pytest.raises(InputError, match=r"settings\.json"):
        install_hook(AGENTS["claude"], file, COMMAND, 100)
    assert file.read_bytes() == saved


def test_a_linked_file_stays_linked_with_its_permissions(tmp_path):
    (kept := write_files(tmp_path, {"dotfiles/claude.json": "{}\n"}) / "dotfiles/claude.json").chmod(0o664)
    (link := tmp_path / "settings.json").symlink_to(kept)
    install_hook(AGENTS["claude"], link, COMMAND, 100)
    assert link.is_symlink() and commands(kept, "Stop") and kept.stat().st_mode & 0o777 == 0o664
    uninstall_hook(AGENTS["claude"], link)
    assert link.is_symlink() and kept.read_text() == "{}\n"


def test_a_ctxagent_that_is_gone_says_so_and_refuses_nothing(tmp_path):
    install_hook(AGENTS["gemini"], file := tmp_path / "settings.json", [f"{tmp_path}/$(x) '/ctxagent", *COMMAND[1:]], 1)
    done = subprocess.run(["sh", "-c", commands(file, "BeforeAgent")[0]], capture_output=True, text=True)
    assert done.returncode == 0 and list(json.loads(done.stdout)) == ["systemMessage"] and "$(x)" in done.stderr
    assert uninstall_hook(AGENTS["gemini"], file) and not file.exists()


@pytest.mark.full
def test_the_command_finds_the_users_settings_and_the_projects(tmp_path, repo, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    monkeypatch.chdir(write_files(repo, {".claude/settings.json": '{"disableAllHooks": true}'}) / ".claude")
    assert "/hooks" in ctxagent("hook", "install", "codex").stdout
    assert os.access(commands(tmp_path / "codex/hooks.json", "Stop")[0].split()[0], os.X_OK)
    assert "disableAllHooks" in ctxagent("hook", "install", "claude", "--project").stdout
    assert commands(repo / ".claude/settings.json", "Stop")[0].startswith("ctxagent hook run claude ")


@given(st.lists(_VALUES, max_size=3), _VALUES, st.sampled_from([None, 1]), st.sampled_from(["", " // ]\n", "/*,*/"]))
def test_any_list_gains_and_loses_just_the_one_item(items, item, indent, comment):
    text = f'{{"list":{comment}{json.dumps(items, indent=indent)[:-1]}{comment}]}}'
    longer = appended(text, ["list"], item)
    assert json.loads(without_comments(longer)) == {"list": [*items, item]}
    for index in range(len(items) + 1):
        shorter, rest = removed(longer, ["list", index]), [*items, item]
        del rest[index]
        assert json.loads(without_comments(shorter)) == {"list": rest}
        assert shorter.count(comment.strip() or "list") >= 1 + bool(comment)


def test_installing_in_both_places_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "own"))
    monkeypatch.chdir(make_repo(tmp_path / "project", {"a": "1"}))
    assert "twice" not in ctxagent("hook", "install", "claude").stdout
    assert "twice" in ctxagent("hook", "install", "claude", "--project").stdout
