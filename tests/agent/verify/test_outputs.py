from ctxagent.agent.verify.outputs import difference


def test_jests_estimate_may_come_and_go():
    assert difference("Time:        1.038 s", "Time:        0.9 s, estimated 1 s").is_explained
