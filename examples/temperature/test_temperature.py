from temperature import warmest


def test_the_warmest_reading():
    assert warmest([18, 25, 21]) == 25
    assert warmest([-4, -9]) == -4
