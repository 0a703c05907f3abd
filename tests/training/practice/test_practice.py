from ctxagent.training.practice import wordings
from ctxagent.training.practice.corpus import read_functions, write_repositories


def test_every_practice_function_passes_its_examples():
    functions = read_functions().values()
    assert len(functions) > 400 and all(function.examples for function in functions)
    for function in functions:
        exec("\n".join([function.source, *function.examples]), {})


def test_held_out_functions_and_wordings_are_in_no_training_repository(tmp_path):
    def defined(split):
        texts = [file.read_text() for repo in write_repositories(split, tmp_path, 1000) for file in repo.iterdir()]
        return {line.partition("(")[0] for text in texts for line in text.split("\n") if line.startswith("def ")}

    assert len(defined("test")) > 100 and not defined("test") & defined("train")
    assert not set(wordings.HELD_OUT) & set(wordings.TRAINING)
    assert not [each.name for each in read_functions().values() if "warmest" in each.source]
