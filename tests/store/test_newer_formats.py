"""What a later release wrote is named and left alone, never read as something else or replaced."""

import json

import pytest

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.importing.sources import read_source
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store import InputError
from ctxagent.store.policy import Promotions
from ctxagent.store.records import read_record, write_record
from ctxagent.store.training import METRICS_NAME, read_metrics
from ctxagent.training.nightly.adapter_files import WEIGHTS_NAME, copy_adapter
from support.repos import write_files
from support.tasks import save_rows, task


def test_a_newer_record_is_not_taken_from_its_spare(tmp_path):
    write_record(path := tmp_path / "promotions.json", Promotions(), spare=True)
    path.write_text("{")
    assert read_record(Promotions, path) == Promotions()
    path.write_text('{"version": 2}')
    with pytest.raises(InputError, match="later release"):
        read_record(Promotions, path)


def test_newer_tasks_and_metrics(tmp_path):
    with pytest.raises(InputError, match="Upgrade"):
        list(TaskSet(str(save_rows(tmp_path / "tasks.jsonl", [task(tmp_path, format=2)]))))
    save_rows(tmp_path / METRICS_NAME, [{"version": 2}])
    with pytest.raises(InputError, match="Upgrade"):
        read_metrics(tmp_path)


def test_a_newer_policys_settings_are_not_stamped_as_older(tmp_path):
    source = write_files(tmp_path / "new", {WEIGHTS_NAME: "", "adapter_config.json": "", "policy.toml": "version = 2"})
    with pytest.raises(InputError, match="version"):
        copy_adapter(source, tmp_path / "copy", source)


@pytest.mark.parametrize("version", [1, 2])
def test_newer_exports_are_skipped(version, tmp_path):
    messages = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": "```bash\nls\n```"}]
    steps = [{"source": "agent", "tool_calls": [{"function_name": "bash", "tool_call_id": "1", "arguments": {}}]}]
    atif = {"schema_version": "ATIF-v1.8", "agent": {}, "steps": steps}
    atif["extra"] = {"version": version, "exported_by": "ctxagent 9"}
    for name, row in (("a.json", atif), ("b.jsonl", {"version": version, "evaluation": False, "messages": messages})):
        (tmp_path / name).write_text(json.dumps(row))
        ((_, run),) = read_source(str(tmp_path / name))
        assert (isinstance(run, Skipped) and "later release" in run.reason) == (version == 2)
