"""Small predicates that validate input."""


def is_blank(text: str) -> bool:
    return text.strip() == ""


assert is_blank("  ") is True
assert is_blank(" a") is False


def is_empty_list(items):
    return len(items) == 0


assert is_empty_list([]) is True
assert is_empty_list([0]) is False


def has_min_length(text, minimum):
    return len(text) >= minimum


assert has_min_length("abc", 3) is True
assert has_min_length("ab", 3) is False
assert has_min_length("abc", 1) is True


def within_max_length(text: str, maximum: int) -> bool:
    return len(text) <= maximum


assert within_max_length("abc", 3) is True
assert within_max_length("abcd", 3) is False
assert within_max_length("a", 3) is True


def is_valid_percent(value):
    return 0 <= value <= 100


assert is_valid_percent(0) is True
assert is_valid_percent(100) is True
assert is_valid_percent(101) is False


def is_valid_port(port: int) -> bool:
    return 1 <= port <= 65535


assert is_valid_port(1) is True
assert is_valid_port(65535) is True
assert is_valid_port(0) is False


def is_byte_value(value):
    return 0 <= value < 256


assert is_byte_value(0) is True
assert is_byte_value(255) is True
assert is_byte_value(256) is False


def is_four_digit_pin(pin):
    return len(pin) == 4 and pin.isdigit()


assert is_four_digit_pin("1234") is True
assert is_four_digit_pin("12345") is False
assert is_four_digit_pin("12a4") is False


def passwords_match(password, confirmation):
    return password == confirmation


assert passwords_match("abc", "abc") is True
assert passwords_match("abc", "abd") is False
assert passwords_match("b", "a") is False


def equal_ignoring_case(first: str, second: str) -> bool:
    return first.lower() == second.lower()


assert equal_ignoring_case("Hi", "hI") is True
assert equal_ignoring_case("a", "b") is False


def is_palindrome_word(word):
    return word == word[::-1]


assert is_palindrome_word("level") is True
assert is_palindrome_word("lever") is False


def are_anagrams(first, second):
    return sorted(first) == sorted(second)


assert are_anagrams("tea", "eat") is True
assert are_anagrams("tea", "ten") is False


def all_unique(items: list) -> bool:
    return len(set(items)) == len(items)


assert all_unique([1, 2, 3]) is True
assert all_unique([1, 2, 1]) is False


def is_sorted_ascending(items):
    return items == sorted(items)


assert is_sorted_ascending([1, 2, 2]) is True
assert is_sorted_ascending([2, 1]) is False


def all_positive(numbers):
    return all(n > 0 for n in numbers)


assert all_positive([1, 2]) is True
assert all_positive([3, 0]) is False


def has_negative(numbers: list[int]) -> bool:
    return any(n < 0 for n in numbers)


assert has_negative([2, -1]) is True
assert has_negative([0, 3]) is False


def has_no_spaces(text):
    return " " not in text


assert has_no_spaces("abc") is True
assert has_no_spaces("a b") is False


def starts_with_capital(word):
    return word[0].isupper()


assert starts_with_capital("Rome") is True
assert starts_with_capital("iPad") is False


def is_http_success(status: int) -> bool:
    """Tell whether the status code is a 2xx one."""
    return 200 <= status < 300


assert is_http_success(200) is True
assert is_http_success(299) is True
assert is_http_success(300) is False


def both_fields_filled(name, email):
    return name != "" and email != ""


assert both_fields_filled("a", "b") is True
assert both_fields_filled("a", "") is False
assert both_fields_filled("", "b") is False


def is_yes_answer(answer):
    cleaned = answer.strip().lower()
    return cleaned in ("y", "yes")


assert is_yes_answer(" Yes") is True
assert is_yes_answer("no") is False


def brackets_match_in_count(text):
    opened = text.count("(")
    closed = text.count(")")
    return opened == closed


assert brackets_match_in_count("(a)") is True
assert brackets_match_in_count("((a)") is False
assert brackets_match_in_count("a)") is False


def is_close_enough(actual, expected, tolerance):
    error = abs(actual - expected)
    return error <= tolerance


assert is_close_enough(12, 10, 2) is True
assert is_close_enough(7, 10, 2) is False
assert is_close_enough(5, 5, 1) is True


def has_letters_and_digits(text: str) -> bool:
    letters = any(ch.isalpha() for ch in text)
    digits = any(ch.isdigit() for ch in text)
    return letters and digits


assert has_letters_and_digits("a1") is True
assert has_letters_and_digits("ab") is False
assert has_letters_and_digits("12") is False


def is_quoted(text):
    if len(text) < 2:
        return False
    return text[0] == "'" and text[-1] == "'"


assert is_quoted("''") is True
assert is_quoted("'ab") is False
assert is_quoted("'") is False


def rows_have_width(rows, width):
    return all(len(row) == width for row in rows)


assert rows_have_width([[1, 2], [3, 4]], 2) is True
assert rows_have_width([[1, 2], [3]], 2) is False


def has_three_dotted_parts(version: str) -> bool:
    parts = version.split(".")
    return len(parts) == 3


assert has_three_dotted_parts("1.2.3") is True
assert has_three_dotted_parts("1.2") is False
assert has_three_dotted_parts("1.2.3.4") is False


def can_edit_post(user, author, is_admin):
    """Only admins and the author may edit."""
    if is_admin:
        return True
    return user == author


assert can_edit_post("a", "a", False) is True
assert can_edit_post("a", "b", False) is False
assert can_edit_post("a", "b", True) is True


def is_strictly_increasing(items):
    """Each item must be greater than the one before."""
    indexes = range(1, len(items))
    return all(items[i] > items[i - 1] for i in indexes)


assert is_strictly_increasing([1, 2, 5]) is True
assert is_strictly_increasing([1, 1, 2]) is False
assert is_strictly_increasing([2, 3, 1]) is False


def is_hex_color(text: str) -> bool:
    """Accept a hash sign followed by six hex digits."""
    if len(text) != 7 or text[0] != "#":
        return False
    return all(ch in "0123456789abcdef" for ch in text[1:])


assert is_hex_color("#00ff7a") is True
assert is_hex_color("#00ff7") is False
assert is_hex_color("#z0ff7a") is False
