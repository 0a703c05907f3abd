"""Conversions of length, mass, volume and data size."""


def km_to_meters(km):
    return km * 1000


assert km_to_meters(3) == 3000
assert km_to_meters(0.5) == 500


def meters_to_km(meters: float) -> float:
    return meters / 1000


assert meters_to_km(2500) == 2.5
assert meters_to_km(4000) == 4


def meters_to_cm(meters):
    return meters * 100


assert meters_to_cm(2) == 200
assert meters_to_cm(1.5) == 150


def mm_to_cm(mm):
    return mm / 10


assert mm_to_cm(25) == 2.5
assert mm_to_cm(70) == 7


def feet_to_inches(feet: int) -> int:
    return feet * 12


assert feet_to_inches(2) == 24
assert feet_to_inches(5) == 60


def feet_to_yards(feet):
    return feet / 3


assert feet_to_yards(9) == 3
assert feet_to_yards(4.5) == 1.5


def miles_to_feet(miles):
    return miles * 5280


assert miles_to_feet(1) == 5280
assert miles_to_feet(2) == 10560


def height_in_inches(feet: int, inches: int) -> int:
    return feet * 12 + inches


assert height_in_inches(5, 6) == 66
assert height_in_inches(6, 1) == 73


def feet_and_inches(inches):
    feet = inches // 12
    return (feet, inches % 12)


assert feet_and_inches(66) == (5, 6)
assert feet_and_inches(24) == (2, 0)


def kg_to_grams(kg):
    return kg * 1000


assert kg_to_grams(2) == 2000
assert kg_to_grams(0.25) == 250


def grams_to_kg(grams: float) -> float:
    return grams / 1000


assert grams_to_kg(500) == 0.5
assert grams_to_kg(3000) == 3


def pounds_to_ounces(pounds):
    return pounds * 16


assert pounds_to_ounces(2) == 32
assert pounds_to_ounces(3) == 48


def stones_to_pounds(stones, pounds):
    """A stone is fourteen pounds."""
    return stones * 14 + pounds


assert stones_to_pounds(10, 3) == 143
assert stones_to_pounds(2, 0) == 28


def pounds_and_ounces(ounces: int) -> tuple:
    pounds = ounces // 16
    rest = ounces % 16
    return (pounds, rest)


assert pounds_and_ounces(35) == (2, 3)
assert pounds_and_ounces(16) == (1, 0)


def liters_to_ml(liters):
    return liters * 1000


assert liters_to_ml(2) == 2000
assert liters_to_ml(0.75) == 750


def gallons_to_quarts(gallons: int) -> int:
    return gallons * 4


assert gallons_to_quarts(3) == 12
assert gallons_to_quarts(5) == 20


def cups_to_pints(cups):
    return cups / 2


assert cups_to_pints(6) == 3
assert cups_to_pints(3) == 1.5


def tablespoons_to_teaspoons(tablespoons):
    """A tablespoon holds three teaspoons."""
    return tablespoons * 3


assert tablespoons_to_teaspoons(2) == 6
assert tablespoons_to_teaspoons(5) == 15


def bytes_to_bits(count: int) -> int:
    return count * 8


assert bytes_to_bits(2) == 16
assert bytes_to_bits(5) == 40


def whole_bytes_for_bits(bits):
    count = bits // 8
    if bits % 8 != 0:
        count += 1
    return count


assert whole_bytes_for_bits(16) == 2
assert whole_bytes_for_bits(17) == 3
assert whole_bytes_for_bits(7) == 1


def full_dozens(items: int) -> int:
    return items // 12


assert full_dozens(24) == 2
assert full_dozens(35) == 2


def fraction_to_percent(fraction):
    return fraction * 100


assert fraction_to_percent(0.5) == 50
assert fraction_to_percent(0.25) == 25


def turns_to_degrees(turns):
    return turns * 360


assert turns_to_degrees(2) == 720
assert turns_to_degrees(0.25) == 90


def hectares_to_square_meters(hectares):
    """A hectare is ten thousand square meters."""
    return hectares * 10000


assert hectares_to_square_meters(2) == 20000
assert hectares_to_square_meters(0.5) == 5000


def total_length_cm(meters_list):
    total = 0
    for meters in meters_list:
        total += meters * 100
    return total


assert total_length_cm([1, 2]) == 300
assert total_length_cm([0.5]) == 50


def distance_unit(meters: int) -> str:
    if meters >= 1000:
        return "km"
    return "m"


assert distance_unit(1000) == "km"
assert distance_unit(999) == "m"
assert distance_unit(2500) == "km"


def scale_recipe(amount, servings, new_servings):
    per_serving = amount / servings
    return per_serving * new_servings


assert scale_recipe(200, 4, 6) == 300
assert scale_recipe(3, 2, 5) == 7.5


def liters_per_100_km(liters, km):
    if km == 0:
        return 0
    return liters * 100 / km


assert liters_per_100_km(15, 200) == 7.5
assert liters_per_100_km(3, 0) == 0


def pixels_to_inches(pixels: int, dpi: int) -> float:
    return pixels / dpi


assert pixels_to_inches(600, 300) == 2
assert pixels_to_inches(150, 100) == 1.5


def kilowatt_hours(watts, hours):
    watt_hours = watts * hours
    return watt_hours / 1000


assert kilowatt_hours(500, 3) == 1.5
assert kilowatt_hours(2000, 4) == 8
