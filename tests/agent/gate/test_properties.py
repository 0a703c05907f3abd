import contextlib
import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ctxagent.agent.gate.change_records import from_record, to_records
from ctxagent.agent.gate.quotes import find_quote, read_output
from ctxagent.agent.gate.roles import Roles
from ctxagent.agent.gate.targets import unseen_lines
from ctxagent.agent.gate.tracker import EditOrigin, FileTracker, Line, texts_of
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.line_diff import hunks
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store.trajectory import FileChange
from support.repos import write_files

code = st.lists(
    st.sampled_from(["", "    pass", "x = 1", "def f(a):", "\treturn a  # é", ")", "404: gone"]), max_size=12
)
contents = st.lists(st.sampled_from([b"a\n", b"b\r\n", b"\n", b"\xe9\n", b"c", b"\0"]), max_size=8).map(b"".join)
prefixes = st.sampled_from(["{text}", "{n:6}\t{text}", "{n}:{text}", "pkg/a.py:{n}:{text}", "pkg/a.py-{n}-{text}"])


def shown(lines, prefix, first=1):
    return "\n".join(prefix.format(n=n, text=text) for n, text in enumerate(lines, first))


@given(code, prefixes, prefixes, st.data())
def test_any_run_of_shown_lines_is_found_under_any_prefix(lines, prefix, quoted_prefix, data):
    start = data.draw(st.integers(0, len(lines)))
    run = lines[start : data.draw(st.integers(start, len(lines)))]
    assume(any(run) and "404: gone" not in lines)
    assert any(find_quote(shown(run, quoted_prefix, start + 1), read_output(shown(lines, prefix))))


@given(code, prefixes, st.data())
def test_a_quote_with_one_foreign_character_is_never_found(lines, prefix, data):
    assume(any(lines))
    quote = "\n".join(lines)
    at = data.draw(st.integers(0, len(quote)))
    assume("404" not in quote)
    assert not any(find_quote(f"{quote[:at]}§{quote[at:]}", read_output(shown(lines, prefix))))


@given(code, code)
def test_targets_are_all_seen_in_a_file_seen_whole_and_never_in_an_unseen_one(before, after):
    old, new = [Line(text) for text in before], [Line(text) for text in after]
    differences = hunks(before, after)
    assert unseen_lines(differences, old, new, set(old)) == {}
    if set(filter(None, before)) - set(after):
        assert unseen_lines(differences, old, new, set())


@settings(max_examples=40)
@given(contents, st.lists(st.none() | contents, min_size=1, max_size=5))
def test_records_rebuild_every_state_and_the_ledger_follows_it(base, states):
    with tempfile.TemporaryDirectory() as folder:
        snapshot = take_snapshot(write_files(Path(folder), {"f": base}))
    with contextlib.closing(snapshot):
        tracker = FileTracker(snapshot)
        for number, data in enumerate(states, 1):
            after = None if data is None else File(data)
            (record,) = to_records([Change("f", tracker.current("f").file, after)], Roles({"f"}, {}, set()), tracker)
            assert from_record(FileChange.model_validate_json(record.model_dump_json()), tracker) == after
            tracker.record(number, "f", after, "patch", EditOrigin(f"o{number}", ()))
            assert tracker.current("f").texts == texts_of(after)
            assert bool(tracker.patch()) == any(tracker.evidence()) == (data != base)
