import pytest
import safetensors.torch
import torch

from ctxagent.training.nightly.adapter_files import WEIGHTS_NAME, is_whole, make_blank
from support.nights import write_adapter


@pytest.mark.parametrize(
    "change",
    [lambda data: data[:-3], lambda data: data + b"x", lambda data: b"", lambda data: b"\xff" * 8 + data[8:]],
    ids=["cut short", "grown", "empty", "bad header"],
)
def test_damaged_weights_are_not_whole(tmp_path, change):
    assert not is_whole(tmp_path) and is_whole(write_adapter(tmp_path))
    (tmp_path / WEIGHTS_NAME).write_bytes(change((tmp_path / WEIGHTS_NAME).read_bytes()))
    assert not is_whole(tmp_path)


def test_a_blank_adapter_keeps_its_a_and_its_number_format(tmp_path):
    ones = torch.ones(2, 3, dtype=torch.bfloat16)
    path = write_adapter(tmp_path) / WEIGHTS_NAME
    safetensors.torch.save_file({"q.lora_A.weight": ones, "q.lora_B.weight": ones.clone()}, path)
    make_blank(tmp_path)
    blank = safetensors.torch.load_file(path)
    torch.testing.assert_close(blank, {"q.lora_A.weight": ones, "q.lora_B.weight": 0 * ones})
    assert is_whole(tmp_path)
