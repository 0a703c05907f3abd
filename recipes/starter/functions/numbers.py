"""Everyday arithmetic on whole numbers."""


def is_even(n: int) -> bool:
    return n % 2 == 0


assert is_even(4) is True
assert is_even(7) is False
assert is_even(6) is True


def is_odd(n):
    return n % 2 == 1


assert is_odd(3) is True
assert is_odd(8) is False
assert is_odd(5) is True


def is_positive(n):
    return n > 0


assert is_positive(1) is True
assert is_positive(0) is False
assert is_positive(-2) is False


def is_divisible(n: int, divisor: int) -> bool:
    return n % divisor == 0


assert is_divisible(12, 4) is True
assert is_divisible(10, 3) is False


def double_number(n):
    return n * 2


assert double_number(3) == 6
assert double_number(-5) == -10


def halve_number(n: float) -> float:
    return n / 2


assert halve_number(8) == 4
assert halve_number(5) == 2.5


def cube_number(n):
    return n**3


assert cube_number(2) == 8
assert cube_number(-3) == -27


def absolute_value(n):
    if n < 0:
        return -n
    return n


assert absolute_value(-4) == 4
assert absolute_value(3) == 3
assert absolute_value(-1) == 1


def absolute_difference(a: int, b: int) -> int:
    return abs(a - b)


assert absolute_difference(3, 8) == 5
assert absolute_difference(9, 2) == 7


def sign_of(n):
    if n == 0:
        return 0
    return 1 if n > 0 else -1


assert sign_of(1) == 1
assert sign_of(0) == 0
assert sign_of(-5) == -1


def clamp_number(value, low, high):
    """Keep the value between low and high."""
    return max(low, min(value, high))


assert clamp_number(5, 1, 9) == 5
assert clamp_number(12, 1, 9) == 9
assert clamp_number(-3, 1, 9) == 1


def last_digit(n: int) -> int:
    return n % 10


assert last_digit(123) == 3
assert last_digit(58) == 8


def tens_digit(n):
    return n // 10 % 10


assert tens_digit(123) == 2
assert tens_digit(58) == 5


def digit_sum(n):
    return sum(int(digit) for digit in str(n))


assert digit_sum(123) == 6
assert digit_sum(905) == 14


def digit_count(n: int) -> int:
    return len(str(abs(n)))


assert digit_count(1234) == 4
assert digit_count(-56) == 2


def factorial(n: int) -> int:
    result = 1
    for i in range(2, n + 1):
        result *= i
    return result


assert factorial(0) == 1
assert factorial(3) == 6
assert factorial(5) == 120


def fibonacci(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


assert fibonacci(1) == 1
assert fibonacci(6) == 8
assert fibonacci(0) == 0


def greatest_common_divisor(a, b):
    while b != 0:
        a, b = b, a % b
    return a


assert greatest_common_divisor(12, 18) == 6
assert greatest_common_divisor(7, 5) == 1


def sum_up_to(n):
    """Add the whole numbers from 1 to n."""
    return n * (n + 1) // 2


assert sum_up_to(4) == 10
assert sum_up_to(5) == 15


def is_prime(n: int) -> bool:
    if n < 2:
        return False
    return all(n % d != 0 for d in range(2, n))


assert is_prime(2) is True
assert is_prime(9) is False
assert is_prime(1) is False


def divisors_of(n):
    return [d for d in range(1, n + 1) if n % d == 0]


assert divisors_of(6) == [1, 2, 3, 6]
assert divisors_of(5) == [1, 5]


def power_of_two(exponent):
    return 2**exponent


assert power_of_two(3) == 8
assert power_of_two(5) == 32


def reciprocal(n: float) -> float:
    return 1 / n


assert reciprocal(4) == 0.25
assert reciprocal(0.5) == 2


def round_down_to_multiple(n, step):
    return n // step * step


assert round_down_to_multiple(17, 5) == 15
assert round_down_to_multiple(12, 4) == 12


def collatz_step(n):
    """Halve an even number, else triple it and add one."""
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


assert collatz_step(6) == 3
assert collatz_step(5) == 16


def largest_of_three(a, b, c):
    return max(a, b, c)


assert largest_of_three(1, 5, 3) == 5
assert largest_of_three(9, 2, 4) == 9
assert largest_of_three(1, 2, 7) == 7


def smaller_number(a: int, b: int) -> int:
    if a < b:
        return a
    return b


assert smaller_number(2, 5) == 2
assert smaller_number(8, 3) == 3


def quotient_and_remainder(a, b):
    return (a // b, a % b)


assert quotient_and_remainder(17, 5) == (3, 2)
assert quotient_and_remainder(8, 2) == (4, 0)


def divide_or_zero(a, b):
    if b == 0:
        return 0
    return a / b


assert divide_or_zero(7, 2) == 3.5
assert divide_or_zero(5, 0) == 0


def discriminant(a, b, c):
    """Return the discriminant of a quadratic."""
    return b * b - 4 * a * c


assert discriminant(1, 5, 6) == 1
assert discriminant(2, 3, 2) == -7
