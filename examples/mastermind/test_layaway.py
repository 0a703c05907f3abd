from layaway import cancel_refund, down_payment, weeks_to_collect


def test_down_payment():
    assert down_payment(123) == 24
    assert down_payment(30) == 10


def test_weeks_to_collect():
    assert weeks_to_collect(100, 20) == 4
    assert weeks_to_collect(60, 7) == 7


def test_cancel_refund():
    assert cancel_refund([20, 15, 10]) == 20
    assert cancel_refund([10, 3]) == 0
