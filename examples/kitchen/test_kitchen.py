import kitchen


def test_scaled():
    assert kitchen.scaled(300, 4, 6) == 450


def test_cups_to_millilitres():
    assert kitchen.cups_to_millilitres(2) == 480


def test_oven_minutes():
    assert kitchen.oven_minutes(3) == 140


def test_is_boiling():
    assert kitchen.is_boiling(100) is True
    assert kitchen.is_boiling(99) is False


def test_leftover():
    assert kitchen.leftover(10, 4) == 6
    assert kitchen.leftover(3, 5) == 0


def test_trays_needed():
    assert kitchen.trays_needed(24, 12) == 2
    assert kitchen.trays_needed(25, 12) == 3


def test_cheapest():
    assert kitchen.cheapest([4, 2, 7]) == 2


def test_hydration():
    assert kitchen.hydration(350, 500) == 70


def test_missing():
    assert kitchen.missing(["egg", "salt"], ["salt"]) == ["egg"]


def test_start_time():
    assert kitchen.start_time(19, 3, 1) == 15


def test_is_vegan():
    assert kitchen.is_vegan(False, False) is True
    assert kitchen.is_vegan(False, True) is False


def test_label():
    assert kitchen.label("soup", "Monday") == "SOUP Monday"
