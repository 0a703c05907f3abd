"""Small functions on lists."""


def first_item(items):
    return items[0]


assert first_item([4, 5, 6]) == 4
assert first_item([7]) == 7


def second_to_last(items):
    return items[-2]


assert second_to_last([1, 2, 3, 4]) == 3
assert second_to_last([8, 9]) == 8


def take_first(items: list, count: int) -> list:
    return items[:count]


assert take_first([1, 2, 3], 2) == [1, 2]
assert take_first([4], 0) == []


def without_ends(items):
    return items[1:-1]


assert without_ends([1, 2, 3, 4]) == [2, 3]
assert without_ends([5, 6]) == []


def every_other_item(items):
    return items[::2]


assert every_other_item([1, 2, 3, 4, 5]) == [1, 3, 5]
assert every_other_item([8, 9]) == [8]


def prepend_item(items: list, item: int) -> list:
    items.insert(0, item)
    return items


assert prepend_item([2, 3], 1) == [1, 2, 3]
assert prepend_item([], 5) == [5]


def concatenate_lists(first, second):
    return first + second


assert concatenate_lists([1], [2, 3]) == [1, 2, 3]
assert concatenate_lists([], [4]) == [4]


def double_each(numbers: list[int]) -> list[int]:
    return [n * 2 for n in numbers]


assert double_each([1, 3]) == [2, 6]
assert double_each([-4]) == [-8]


def keep_positive(numbers):
    return [n for n in numbers if n > 0]


assert keep_positive([-1, 0, 1]) == [1]
assert keep_positive([3, 4]) == [3, 4]


def keep_below(numbers, limit):
    return [n for n in numbers if n < limit]


assert keep_below([1, 5, 9], 5) == [1]
assert keep_below([2, 3], 4) == [2, 3]


def remove_all(items, value):
    return [item for item in items if item != value]


assert remove_all([1, 2, 3, 2], 2) == [1, 3]
assert remove_all([4], 5) == [4]


def add_to_each(numbers: list, amount: int) -> list:
    return [n + amount for n in numbers]


assert add_to_each([1, 2], 10) == [11, 12]
assert add_to_each([5], -1) == [4]


def second_smallest(numbers):
    return sorted(numbers)[1]


assert second_smallest([9, 1, 7, 4]) == 4
assert second_smallest([5, 2]) == 5


def largest_three(numbers):
    """Return the three largest, biggest first."""
    return sorted(numbers, reverse=True)[:3]


assert largest_three([1, 9, 4, 7]) == [9, 7, 4]
assert largest_three([2, 5]) == [5, 2]


def rotate_left(items: list, steps: int) -> list:
    return items[steps:] + items[:steps]


assert rotate_left([1, 2, 3], 1) == [2, 3, 1]
assert rotate_left([1, 2, 3], 2) == [3, 1, 2]


def remove_at(items, index):
    return items[:index] + items[index + 1 :]


assert remove_at([4, 5, 6], 1) == [4, 6]
assert remove_at([4, 5], 0) == [5]


def insert_after(items, index, value):
    return [*items[: index + 1], value, *items[index + 1 :]]


assert insert_after([1, 3], 0, 2) == [1, 2, 3]
assert insert_after([5], 0, 4) == [5, 4]


def add_pairwise(left: list, right: list) -> list:
    return [left[i] + right[i] for i in range(len(left))]


assert add_pairwise([1, 2], [10, 20]) == [11, 22]
assert add_pairwise([3], [4]) == [7]


def count_negatives(numbers: list[int]) -> int:
    return sum(1 for n in numbers if n < 0)


assert count_negatives([-1, 0, 2, -5]) == 2
assert count_negatives([3]) == 0


def first_column(rows):
    return [row[0] for row in rows]


assert first_column([[1, 2], [3, 4]]) == [1, 3]
assert first_column([[5]]) == [5]


def pad_with_zeros(items, length):
    """Add zeros at the end to reach the given length."""
    missing = length - len(items)
    return items + [0] * missing


assert pad_with_zeros([7], 3) == [7, 0, 0]
assert pad_with_zeros([1, 2], 2) == [1, 2]


def flatten_rows(rows):
    flat = []
    for row in rows:
        flat += row
    return flat


assert flatten_rows([[1, 2], [3]]) == [1, 2, 3]
assert flatten_rows([[], [4]]) == [4]


def add_up_items(numbers: list[int]) -> int:
    total = 0
    for number in numbers:
        total += number
    return total


assert add_up_items([1, 2, 4]) == 7
assert add_up_items([]) == 0


def first_above(numbers, limit):
    for number in numbers:
        if number > limit:
            return number
    return None


assert first_above([1, 5, 8], 5) == 8
assert first_above([3, 4], 2) == 3


def index_or_minus_one(items, target):
    for index, item in enumerate(items):
        if item == target:
            return index
    return -1


assert index_or_minus_one([4, 5, 6], 6) == 2
assert index_or_minus_one([4], 9) == -1


def last_or_default(items, default):
    if not items:
        return default
    return items[-1]


assert last_or_default([1, 2, 3], 0) == 3
assert last_or_default([], 9) == 9


def first_half(items: list) -> list:
    middle = len(items) // 2
    return items[:middle]


assert first_half([1, 2, 3, 4]) == [1, 2]
assert first_half([5, 6]) == [5]


def swap_ends(items):
    result = list(items)
    result[0], result[-1] = result[-1], result[0]
    return result


assert swap_ends([1, 2, 3]) == [3, 2, 1]
assert swap_ends([4, 5]) == [5, 4]


def append_if_missing(items: list, item: int) -> list:
    """Add the item at the end unless it is there."""
    if item in items:
        return items
    return [*items, item]


assert append_if_missing([1, 2], 3) == [1, 2, 3]
assert append_if_missing([1, 2], 2) == [1, 2]


def gaps_between_items(numbers):
    """Return how much each item adds to the one before."""
    count = len(numbers) - 1
    return [numbers[i + 1] - numbers[i] for i in range(count)]


assert gaps_between_items([1, 4, 9]) == [3, 5]
assert gaps_between_items([5, 3]) == [-2]
