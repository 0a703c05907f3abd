from mastermind import black_pegs, code_count, white_pegs


def test_black_pegs():
    assert black_pegs("rgby", "rgbb") == 3
    assert black_pegs("rrgg", "rbyy") == 1


def test_white_pegs():
    assert white_pegs("rgby", "rbgg") == 2
    assert white_pegs("rrgg", "rgrb") == 2


def test_code_count():
    assert code_count(6, 4) == 360
    assert code_count(5, 2) == 20
