"""A dozen small functions, for `ctxagent nightly --preset smoke`."""


def scaled(amount, servings, wanted):
    return amount * wanted / servings


def cups_to_millilitres(cups):
    return cups * 240


def oven_minutes(kilograms):
    return 20 + kilograms * 40


def is_boiling(celsius):
    return celsius >= 100


def leftover(cooked, eaten):
    return max(0, cooked - eaten)


def trays_needed(biscuits, per_tray):
    return (biscuits + per_tray - 1) // per_tray


def cheapest(prices):
    return min(prices)


def hydration(water, flour):
    return water / flour * 100


def missing(needed, stocked):
    return [item for item in needed if item not in stocked]


def start_time(dinner, cooking, resting):
    return dinner - cooking - resting


def is_vegan(has_meat, has_dairy):
    return not has_meat and not has_dairy


def label(dish, day):
    return dish.upper() + " " + day
