def down_payment(price):
    """Ask a fifth rounded down, at least 10 but at most the price."""
    fifth = price // 5
    asked = max(fifth, 10)
    return min(asked, price)


def weeks_to_collect(price, weekly):
    """Count positive weekly payments needed after the down payment."""
    owed = price - down_payment(price)
    weeks = 0
    while owed > 0:
        owed -= weekly
        weeks += 1
    return weeks


def cancel_refund(payments):
    """Return all payments but the first, less 5, never below 0."""
    later = payments[1:]
    refund = sum(later) - 5
    return max(0, refund)
