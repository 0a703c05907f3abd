"""Small functions on trips, luggage and bookings."""


def round_trip_distance(one_way):
    return one_way * 2


assert round_trip_distance(15) == 30
assert round_trip_distance(4) == 8


def distance_remaining(total: int, travelled: int) -> int:
    return total - travelled


assert distance_remaining(100, 40) == 60
assert distance_remaining(7, 7) == 0


def odometer_trip_length(start, end):
    return end - start


assert odometer_trip_length(100, 150) == 50
assert odometer_trip_length(20, 23) == 3


def fuel_needed(distance, km_per_litre):
    return distance / km_per_litre


assert fuel_needed(100, 10) == 10.0
assert fuel_needed(30, 12) == 2.5


def driving_range(litres: int, km_per_litre: int) -> int:
    return litres * km_per_litre


assert driving_range(10, 15) == 150
assert driving_range(3, 8) == 24


def hotel_nights(check_in_day, check_out_day):
    return check_out_day - check_in_day


assert hotel_nights(3, 7) == 4
assert hotel_nights(10, 11) == 1


def hotel_bill(nights, rate, cleaning_fee):
    return nights * rate + cleaning_fee


assert hotel_bill(3, 50, 20) == 170
assert hotel_bill(1, 80, 0) == 80


def cab_ride_cost(base: int, per_km: int, km: int) -> int:
    return base + per_km * km


assert cab_ride_cost(3, 2, 10) == 23
assert cab_ride_cost(5, 2, 0) == 5


def bag_is_overweight(weight, limit):
    return weight > limit


assert bag_is_overweight(24, 23) is True
assert bag_is_overweight(23, 23) is False


def excess_baggage(weight: int, allowance: int) -> int:
    return max(weight - allowance, 0)


assert excess_baggage(25, 20) == 5
assert excess_baggage(18, 20) == 0


def empty_seats(seats, passengers):
    return seats - passengers


assert empty_seats(50, 42) == 8
assert empty_seats(4, 4) == 0


def flight_is_overbooked(booked: int, seats: int) -> bool:
    return booked > seats


assert flight_is_overbooked(101, 100) is True
assert flight_is_overbooked(100, 100) is False


def buses_needed(people, seats):
    """Round up so that everyone gets a seat."""
    return (people + seats - 1) // seats


assert buses_needed(80, 40) == 2
assert buses_needed(81, 40) == 3


def passengers_after_stop(aboard, got_off, got_on):
    return aboard - got_off + got_on


assert passengers_after_stop(10, 3, 5) == 12
assert passengers_after_stop(4, 4, 1) == 1


def final_destination(stops: list[str]) -> str:
    return stops[-1]


assert final_destination(["Rome", "Bern", "Oslo"]) == "Oslo"
assert final_destination(["Lima"]) == "Lima"


def return_route(stops):
    return stops[::-1]


assert return_route(["A", "B", "C"]) == ["C", "B", "A"]
assert return_route(["X", "Y"]) == ["Y", "X"]


def count_layovers(flights):
    return len(flights) - 1


assert count_layovers(["F1", "F2", "F3"]) == 2
assert count_layovers(["F1"]) == 0


def is_domestic_trip(from_country, to_country):
    return from_country == to_country


assert is_domestic_trip("FR", "FR") is True
assert is_domestic_trip("FR", "DE") is False


def can_board(has_ticket: bool, has_passport: bool) -> bool:
    return has_ticket and has_passport


assert can_board(True, True) is True
assert can_board(True, False) is False
assert can_board(False, True) is False


def floors_between(start_floor, end_floor):
    return abs(end_floor - start_floor)


assert floors_between(2, 7) == 5
assert floors_between(6, 3) == 3


def next_station(line, current):
    position = line.index(current)
    return line[position + 1]


assert next_station(["A", "B", "C"], "A") == "B"
assert next_station(["A", "B", "C"], "B") == "C"


def total_route_length(legs: list[int]) -> int:
    distance = 0
    for leg in legs:
        distance += leg
    return distance


assert total_route_length([10, 20, 5]) == 35
assert total_route_length([]) == 0


def half_fare_for_child(fare, is_child):
    if is_child:
        return fare / 2
    return fare


assert half_fare_for_child(9, True) == 4.5
assert half_fare_for_child(9, False) == 9


def can_reach_on_tank(distance, litres, km_per_litre):
    reach = litres * km_per_litre
    return reach >= distance


assert can_reach_on_tank(100, 10, 10) is True
assert can_reach_on_tank(101, 10, 10) is False
assert can_reach_on_tank(20, 5, 10) is True


def family_fare(adults, children, adult_fare, child_fare):
    adult_total = adults * adult_fare
    child_total = children * child_fare
    return adult_total + child_total


assert family_fare(2, 3, 10, 4) == 32
assert family_fare(1, 0, 8, 5) == 8


def capped_daily_fare(rides: int, fare: int, cap: int) -> int:
    """Pay for each ride, but never more than the cap."""
    total = rides * fare
    return min(total, cap)


assert capped_daily_fare(2, 3, 10) == 6
assert capped_daily_fare(5, 3, 10) == 10


def is_window_seat(seat):
    """Seats lettered A and F are by the window."""
    letter = seat[-1]
    return letter == "A" or letter == "F"


assert is_window_seat("12A") is True
assert is_window_seat("3F") is True
assert is_window_seat("7C") is False


def trip_cost_per_person(fuel, tolls, people):
    total = fuel + tolls
    return total / people


assert trip_cost_per_person(40, 10, 4) == 12.5
assert trip_cost_per_person(20, 4, 2) == 12.0


def visa_days_left(allowed: int, stayed: int) -> int:
    if stayed >= allowed:
        return 0
    return allowed - stayed


assert visa_days_left(90, 30) == 60
assert visa_days_left(30, 35) == 0


def first_free_seat(seats, taken):
    """Return the first seat that nobody has taken."""
    for seat in seats:
        if seat not in taken:
            return seat
    return None


assert first_free_seat([1, 2, 3], [1]) == 2
assert first_free_seat([4, 5], [5]) == 4
