from ctxagent.common.log import LOG_NAME
from support.actions import WHOLE_FIX
from support.servers import failure


def test_a_run_leaves_a_private_debug_log_without_its_key(run):
    key = "k3y-0f-7he-5erver"
    solved = run(WHOLE_FIX[0], failure(400, f"Nothing for {key}"), model={"api_key": key})
    log = solved.result.out / LOG_NAME
    assert "o1: view took" in log.read_text() and "Nothing for [redacted]" in log.read_text()
    assert key not in log.read_text() and log.stat().st_mode & 0o077 == 0
