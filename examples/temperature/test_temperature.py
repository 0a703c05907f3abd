from temperature import to_fahrenheit


def test_water_boils():
    assert to_fahrenheit(100) == 212
