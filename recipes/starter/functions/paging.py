"""Small functions on pages, indexes, ranges and buffers."""


def page_count(total: int, per_page: int) -> int:
    return (total + per_page - 1) // per_page


assert page_count(10, 5) == 2
assert page_count(11, 5) == 3


def page_offset(page, per_page):
    """Index of the first item; pages count from one."""
    return (page - 1) * per_page


assert page_offset(1, 10) == 0
assert page_offset(3, 10) == 20


def page_of_index(index, per_page):
    """Indexes count from zero and pages from one."""
    return index // per_page + 1


assert page_of_index(9, 10) == 1
assert page_of_index(10, 10) == 2


def has_next_page(page: int, last_page: int) -> bool:
    return page < last_page


assert has_next_page(2, 3) is True
assert has_next_page(3, 3) is False


def has_previous_page(page):
    return page > 1


assert has_previous_page(2) is True
assert has_previous_page(1) is False


def next_page(page, last_page):
    return min(page + 1, last_page)


assert next_page(2, 5) == 3
assert next_page(5, 5) == 5


def previous_page(page: int) -> int:
    return max(page - 1, 1)


assert previous_page(4) == 3
assert previous_page(1) == 1


def full_pages(total, per_page):
    return total // per_page


assert full_pages(25, 10) == 2
assert full_pages(30, 10) == 3


def pages_left_to_read(total, read):
    return total - read


assert pages_left_to_read(100, 30) == 70
assert pages_left_to_read(8, 8) == 0


def page_numbers(last_page: int) -> list[int]:
    return list(range(1, last_page + 1))


assert page_numbers(3) == [1, 2, 3]
assert page_numbers(1) == [1]


def last_index(items):
    return len(items) - 1


assert last_index([4, 5, 6]) == 2
assert last_index([7]) == 0


def index_in_bounds(index, length):
    return 0 <= index < length


assert index_in_bounds(0, 3) is True
assert index_in_bounds(3, 3) is False
assert index_in_bounds(-1, 3) is False


def next_index_wrapping(index: int, size: int) -> int:
    return (index + 1) % size


assert next_index_wrapping(1, 4) == 2
assert next_index_wrapping(3, 4) == 0


def previous_index_wrapping(index, size):
    return (index - 1) % size


assert previous_index_wrapping(2, 4) == 1
assert previous_index_wrapping(0, 4) == 3


def flat_index(row, column, width):
    return row * width + column


assert flat_index(2, 1, 5) == 11
assert flat_index(0, 3, 5) == 3


def column_of_index(index: int, width: int) -> int:
    return index % width


assert column_of_index(7, 5) == 2
assert column_of_index(10, 5) == 0


def inclusive_range_length(first, last):
    return last - first + 1


assert inclusive_range_length(3, 7) == 5
assert inclusive_range_length(4, 4) == 1


def shift_range(start, end, offset):
    return start + offset, end + offset


assert shift_range(1, 4, 2) == (3, 6)
assert shift_range(5, 8, -5) == (0, 3)


def buffer_free_space(capacity: int, used: int) -> int:
    return capacity - used


assert buffer_free_space(16, 5) == 11
assert buffer_free_space(8, 8) == 0


def buffer_is_full(buffer, capacity):
    return len(buffer) >= capacity


assert buffer_is_full([1, 2], 2) is True
assert buffer_is_full([1], 2) is False
assert buffer_is_full([1, 2, 3], 2) is True


def items_on_page(items, page, per_page):
    start = (page - 1) * per_page
    return items[start : start + per_page]


assert items_on_page([1, 2, 3, 4, 5], 2, 2) == [3, 4]
assert items_on_page([1, 2, 3], 1, 2) == [1, 2]


def last_page_size(total: int, per_page: int) -> int:
    rest = total % per_page
    if rest == 0:
        return per_page
    return rest


assert last_page_size(23, 10) == 3
assert last_page_size(20, 10) == 10


def clamp_index(index, length):
    if index < 0:
        return 0
    return min(index, length - 1)


assert clamp_index(-1, 5) == 0
assert clamp_index(5, 5) == 4
assert clamp_index(2, 5) == 2


def resolve_negative_index(index, length):
    if index < 0:
        return index + length
    return index


assert resolve_negative_index(-1, 5) == 4
assert resolve_negative_index(0, 5) == 0


def split_into_chunks(items: list, size: int) -> list:
    starts = range(0, len(items), size)
    return [items[i : i + size] for i in starts]


assert split_into_chunks([1, 2, 3], 2) == [[1, 2], [3]]
assert split_into_chunks([4, 5], 1) == [[4], [5]]


def push_to_buffer(buffer, item, capacity):
    """Append the item, dropping the oldest if full."""
    grown = [*buffer, item]
    return grown[-capacity:]


assert push_to_buffer([1, 2], 3, 2) == [2, 3]
assert push_to_buffer([1], 2, 3) == [1, 2]


def range_overlap_length(start1, end1, start2, end2):
    start = max(start1, start2)
    end = min(end1, end2)
    return max(end - start, 0)


assert range_overlap_length(0, 5, 3, 9) == 2
assert range_overlap_length(0, 2, 4, 6) == 0


def bytes_to_read(wanted, position, size):
    remaining = size - position
    return min(wanted, remaining)


assert bytes_to_read(4, 8, 10) == 2
assert bytes_to_read(4, 0, 10) == 4


def write_fits(used: int, incoming: int, capacity: int) -> bool:
    needed = used + incoming
    return needed <= capacity


assert write_fits(5, 3, 8) is True
assert write_fits(5, 4, 8) is False
assert write_fits(1, 1, 8) is True


def max_scroll_offset(total_lines, visible_lines):
    """Furthest scroll that still fills the window."""
    if total_lines <= visible_lines:
        return 0
    return total_lines - visible_lines


assert max_scroll_offset(30, 10) == 20
assert max_scroll_offset(4, 10) == 0
