"""Times of day, durations and calendars."""


def hours_to_minutes(hours: int) -> int:
    return hours * 60


assert hours_to_minutes(2) == 120
assert hours_to_minutes(5) == 300


def seconds_to_minutes(seconds):
    return seconds / 60


assert seconds_to_minutes(90) == 1.5
assert seconds_to_minutes(180) == 3


def days_to_hours(days):
    return days * 24


assert days_to_hours(2) == 48
assert days_to_hours(3) == 72


def weeks_to_days(weeks):
    return weeks * 7


assert weeks_to_days(2) == 14
assert weeks_to_days(5) == 35


def full_weeks(days: int) -> int:
    return days // 7


assert full_weeks(14) == 2
assert full_weeks(20) == 2


def minutes_since_midnight(hour, minute):
    return hour * 60 + minute


assert minutes_since_midnight(1, 30) == 90
assert minutes_since_midnight(10, 5) == 605


def total_seconds(hours, minutes, seconds):
    total_minutes = hours * 60 + minutes
    return total_minutes * 60 + seconds


assert total_seconds(1, 2, 3) == 3723
assert total_seconds(0, 5, 10) == 310


def hours_and_minutes(minutes: int) -> tuple:
    hours = minutes // 60
    return (hours, minutes % 60)


assert hours_and_minutes(135) == (2, 15)
assert hours_and_minutes(60) == (1, 0)


def hour_after(hour, elapsed):
    """Wrap around on a 24-hour clock."""
    return (hour + elapsed) % 24


assert hour_after(22, 5) == 3
assert hour_after(9, 4) == 13


def to_twelve_hour(hour: int) -> int:
    if hour % 12 == 0:
        return 12
    return hour % 12


assert to_twelve_hour(15) == 3
assert to_twelve_hour(0) == 12
assert to_twelve_hour(12) == 12


def am_or_pm(hour):
    if hour < 12:
        return "am"
    return "pm"


assert am_or_pm(11) == "am"
assert am_or_pm(12) == "pm"
assert am_or_pm(18) == "pm"


def is_leap_year(year: int) -> bool:
    if year % 100 == 0:
        return year % 400 == 0
    return year % 4 == 0


assert is_leap_year(2024) is True
assert is_leap_year(1900) is False
assert is_leap_year(2000) is True


def days_in_year(is_leap):
    return 366 if is_leap else 365


assert days_in_year(True) == 366
assert days_in_year(False) == 365


def quarter_of_month(month):
    return (month - 1) // 3 + 1


assert quarter_of_month(3) == 1
assert quarter_of_month(4) == 2
assert quarter_of_month(12) == 4


def next_month(month: int) -> int:
    if month == 12:
        return 1
    return month + 1


assert next_month(12) == 1
assert next_month(5) == 6


def previous_month(month):
    if month == 1:
        return 12
    return month - 1


assert previous_month(1) == 12
assert previous_month(7) == 6


def is_weekend_day(weekday):
    """Monday is 0 and Sunday is 6."""
    return weekday >= 5


assert is_weekend_day(4) is False
assert is_weekend_day(5) is True
assert is_weekend_day(6) is True


def age_in_year(birth_year, year):
    return year - birth_year


assert age_in_year(1990, 2020) == 30
assert age_in_year(2001, 2008) == 7


def decade_start(year: int) -> int:
    return year - year % 10


assert decade_start(1987) == 1980
assert decade_start(2020) == 2020


def century_of_year(year):
    return (year + 99) // 100


assert century_of_year(1900) == 19
assert century_of_year(1901) == 20


def seconds_remaining(limit, elapsed):
    return max(0, limit - elapsed)


assert seconds_remaining(60, 45) == 15
assert seconds_remaining(30, 40) == 0


def is_past_deadline(now: int, deadline: int) -> bool:
    return now > deadline


assert is_past_deadline(11, 10) is True
assert is_past_deadline(10, 10) is False
assert is_past_deadline(4, 10) is False


def days_inclusive(first_day, last_day):
    """Count both the first and the last day."""
    return last_day - first_day + 1


assert days_inclusive(3, 7) == 5
assert days_inclusive(4, 4) == 1


def minute_hand_degrees(minute):
    return minute * 6


assert minute_hand_degrees(15) == 90
assert minute_hand_degrees(40) == 240


def hours_until_midnight(hour: int) -> int:
    return 24 - hour


assert hours_until_midnight(21) == 3
assert hours_until_midnight(6) == 18


def shift_hours(start_hour, end_hour):
    """A shift may run past midnight."""
    if end_hour < start_hour:
        end_hour += 24
    return end_hour - start_hour


assert shift_hours(9, 17) == 8
assert shift_hours(22, 6) == 8
assert shift_hours(5, 5) == 0


def is_during_hours(hour, start, end):
    return start <= hour < end


assert is_during_hours(9, 9, 17) is True
assert is_during_hours(17, 9, 17) is False
assert is_during_hours(12, 9, 17) is True


def seconds_to_millis(seconds):
    return seconds * 1000


assert seconds_to_millis(3) == 3000
assert seconds_to_millis(0.5) == 500


def age_in_months(years: int, months: int) -> int:
    return years * 12 + months


assert age_in_months(2, 3) == 27
assert age_in_months(1, 6) == 18


def arrival_minute(departure, legs):
    minute = departure
    for leg in legs:
        minute += leg
    return minute


assert arrival_minute(10, [5, 20]) == 35
assert arrival_minute(7, []) == 7
