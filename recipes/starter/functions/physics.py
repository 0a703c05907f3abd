"""Motion, energy and electricity."""


def average_speed(distance: float, time: float) -> float:
    return distance / time


assert average_speed(100, 4) == 25
assert average_speed(9, 2) == 4.5


def distance_travelled(speed, time):
    return speed * time


assert distance_travelled(60, 2) == 120
assert distance_travelled(5, 3) == 15


def travel_time(distance, speed):
    return distance / speed


assert travel_time(120, 60) == 2
assert travel_time(10, 4) == 2.5


def acceleration(start_speed, end_speed, time):
    change = end_speed - start_speed
    return change / time


assert acceleration(10, 30, 4) == 5
assert acceleration(8, 3, 2) == -2.5


def final_velocity(initial, acceleration, time):
    return initial + acceleration * time


assert final_velocity(5, 2, 3) == 11
assert final_velocity(20, -3, 4) == 8


def force_from_mass(mass: float, acceleration: float) -> float:
    return mass * acceleration


assert force_from_mass(4, 3) == 12
assert force_from_mass(10, 0.5) == 5


def momentum(mass, velocity):
    return mass * velocity


assert momentum(3, 5) == 15
assert momentum(2, -4) == -8


def kinetic_energy(mass, speed):
    return mass * speed**2 / 2


assert kinetic_energy(4, 3) == 18
assert kinetic_energy(1, 5) == 12.5


def potential_energy(mass, gravity, height):
    weight = mass * gravity
    return weight * height


assert potential_energy(2, 10, 3) == 60
assert potential_energy(5, 4, 2) == 40


def work_done(force: int, distance: int) -> int:
    return force * distance


assert work_done(10, 3) == 30
assert work_done(7, 2) == 14


def power_from_work(work, seconds):
    return work / seconds


assert power_from_work(100, 5) == 20
assert power_from_work(9, 2) == 4.5


def density(mass: float, volume: float) -> float:
    return mass / volume


assert density(10, 4) == 2.5
assert density(18, 3) == 6


def pressure(force, area):
    """Return the force per unit of area."""
    return force / area


assert pressure(50, 5) == 10
assert pressure(3, 4) == 0.75


def ohm_voltage(current, resistance):
    return current * resistance


assert ohm_voltage(2, 5) == 10
assert ohm_voltage(3, 4) == 12


def ohm_current(voltage: float, resistance: float) -> float:
    return voltage / resistance


assert ohm_current(12, 4) == 3
assert ohm_current(5, 2) == 2.5


def electric_power(voltage, current):
    return voltage * current


assert electric_power(12, 2) == 24
assert electric_power(5, 3) == 15


def series_resistance(resistors: list) -> int:
    total = 0
    for resistance in resistors:
        total += resistance
    return total


assert series_resistance([10, 20, 5]) == 35
assert series_resistance([4]) == 4


def parallel_resistance(r1, r2):
    product = r1 * r2
    return product / (r1 + r2)


assert parallel_resistance(6, 3) == 2
assert parallel_resistance(5, 5) == 2.5


def frequency_from_period(period):
    return 1 / period


assert frequency_from_period(0.5) == 2
assert frequency_from_period(4) == 0.25


def wavelength(speed: float, frequency: float) -> float:
    return speed / frequency


assert wavelength(340, 170) == 2
assert wavelength(6, 4) == 1.5


def spring_energy(stiffness, stretch):
    return 0.5 * stiffness * stretch**2


assert spring_energy(4, 3) == 18
assert spring_energy(10, 1) == 5


def fall_distance(gravity, seconds):
    """Return how far an object falls from rest."""
    return gravity * seconds**2 / 2


assert fall_distance(10, 3) == 45
assert fall_distance(3, 1) == 1.5


def efficiency_percent(useful, supplied):
    if supplied == 0:
        return 0
    return 100 * useful / supplied


assert efficiency_percent(30, 80) == 37.5
assert efficiency_percent(0, 0) == 0


def will_float(density: float, fluid_density: float) -> bool:
    return density < fluid_density


assert will_float(1, 2) is True
assert will_float(2, 2) is False
assert will_float(3, 2) is False


def is_speeding(speed, limit):
    return speed > limit


assert is_speeding(51, 50) is True
assert is_speeding(50, 50) is False
assert is_speeding(30, 50) is False


def mass_after_half_lives(mass, half_lives):
    for _ in range(half_lives):
        mass /= 2
    return mass


assert mass_after_half_lives(80, 3) == 10
assert mass_after_half_lives(5, 1) == 2.5


def echo_distance(sound_speed, delay):
    """The sound travels there and back."""
    path = sound_speed * delay
    return path / 2


assert echo_distance(340, 3) == 510
assert echo_distance(5, 1) == 2.5


def upstream_speed(boat_speed: int, current: int) -> int:
    return boat_speed - current


assert upstream_speed(10, 3) == 7
assert upstream_speed(8, 2) == 6


def is_lever_balanced(mass1, arm1, mass2, arm2):
    left = mass1 * arm1
    right = mass2 * arm2
    return left == right


assert is_lever_balanced(2, 6, 3, 4) is True
assert is_lever_balanced(2, 5, 3, 4) is False
assert is_lever_balanced(5, 4, 2, 3) is False


def neutron_count(mass_number, protons):
    return mass_number - protons


assert neutron_count(23, 11) == 12
assert neutron_count(14, 6) == 8
