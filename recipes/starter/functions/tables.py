"""Small functions on dicts and sets."""


def count_or_zero(counts, key):
    return counts.get(key, 0)


assert count_or_zero({"a": 2}, "a") == 2
assert count_or_zero({"a": 2}, "b") == 0


def common_members(first: set, second: set) -> set:
    return first & second


assert common_members({1, 2}, {2, 3}) == {2}
assert common_members({4, 5}, {4, 5, 6}) == {4, 5}


def union_of_tags(first, second):
    return first | second


assert union_of_tags({"a"}, {"b"}) == {"a", "b"}
assert union_of_tags({"a"}, {"a"}) == {"a"}


def only_in_first(first: set, second: set) -> set:
    return first - second


assert only_in_first({1, 2}, {2, 3}) == {1}
assert only_in_first({4, 5}, {6}) == {4, 5}


def in_exactly_one(first, second):
    return first ^ second


assert in_exactly_one({1, 2}, {2, 3}) == {1, 3}
assert in_exactly_one({4}, {5}) == {4, 5}


def is_subset(part: set, whole: set) -> bool:
    return part <= whole


assert is_subset({1}, {1, 2}) is True
assert is_subset({1}, {1}) is True
assert is_subset({1, 3}, {1}) is False


def has_key(table, key):
    return key in table


assert has_key({"a": 1}, "a") is True
assert has_key({"a": 1}, "b") is False


def without_key(table, key):
    return {k: v for k, v in table.items() if k != key}


assert without_key({"a": 1, "b": 2}, "a") == {"b": 2}
assert without_key({"a": 1}, "z") == {"a": 1}


def keys_with_value(table, value):
    return [k for k, v in table.items() if v == value]


assert keys_with_value({"a": 1, "b": 2}, 2) == ["b"]
assert keys_with_value({"a": 1}, 0) == []


def keys_above(table: dict, limit: int) -> list:
    return [k for k, v in table.items() if v > limit]


assert keys_above({"a": 1, "b": 5}, 1) == ["b"]
assert keys_above({"a": 2}, 3) == []


def scale_values(table, factor):
    return {k: v * factor for k, v in table.items()}


assert scale_values({"a": 2}, 3) == {"a": 6}
assert scale_values({"b": 5}, 0) == {"b": 0}


def drop_zero_values(table):
    return {k: v for k, v in table.items() if v != 0}


assert drop_zero_values({"a": 0, "b": 1}) == {"b": 1}
assert drop_zero_values({"c": -2}) == {"c": -2}


def apply_overrides(defaults: dict, overrides: dict) -> dict:
    """Merge two dicts, letting the overrides win."""
    return defaults | overrides


assert apply_overrides({"a": 1}, {"a": 2}) == {"a": 2}
assert apply_overrides({"a": 1}, {}) == {"a": 1}


def missing_keys(table, required):
    return [key for key in required if key not in table]


assert missing_keys({"a": 1}, ["a", "b"]) == ["b"]
assert missing_keys({"a": 1}, ["a"]) == []


def count_shared_keys(first, second):
    return len(set(first) & set(second))


assert count_shared_keys({"a": 1, "b": 2}, {"b": 3}) == 1
assert count_shared_keys({"a": 1}, {"c": 1}) == 0


def count_duplicates(items: list) -> int:
    return len(items) - len(set(items))


assert count_duplicates([1, 1, 1, 2]) == 2
assert count_duplicates([3, 4]) == 0


def first_key_alphabetically(table):
    return sorted(table)[0]


assert first_key_alphabetically({"b": 1, "a": 2}) == "a"
assert first_key_alphabetically({"z": 1}) == "z"


def dict_from_pairs(pairs):
    return {pair[0]: pair[1] for pair in pairs}


assert dict_from_pairs([("a", 1)]) == {"a": 1}
assert dict_from_pairs([(1, 2), (3, 4)]) == {1: 2, 3: 4}


def zero_counts(keys: list) -> dict:
    return dict.fromkeys(keys, 0)


assert zero_counts(["a"]) == {"a": 0}
assert zero_counts([1, 2]) == {1: 0, 2: 0}


def prefix_keys(table, prefix):
    return {prefix + k: v for k, v in table.items()}


assert prefix_keys({"a": 1}, "x_") == {"x_a": 1}
assert prefix_keys({"id": 2}, "_") == {"_id": 2}


def tally_items(items):
    counts = {}
    for item in items:
        counts[item] = counts.get(item, 0) + 1
    return counts


assert tally_items(["a", "a"]) == {"a": 2}
assert tally_items([5, 6]) == {5: 1, 6: 1}


def increment_count(counts: dict, key: str) -> dict:
    counts[key] = counts.get(key, 0) + 1
    return counts


assert increment_count({"a": 2}, "a") == {"a": 3}
assert increment_count({}, "b") == {"b": 1}


def merge_counts(first, second):
    """Add two tables of counts together."""
    merged = dict(first)
    for key, count in second.items():
        merged[key] = merged.get(key, 0) + count
    return merged


assert merge_counts({"a": 1}, {"a": 2}) == {"a": 3}
assert merge_counts({}, {"b": 4}) == {"b": 4}


def lookup_or_default(table, key, default):
    if key in table:
        return table[key]
    return default


assert lookup_or_default({"a": 1}, "a", 9) == 1
assert lookup_or_default({"a": 1}, "b", 9) == 9


def set_if_absent(table: dict, key: str, value: int) -> dict:
    if key not in table:
        table[key] = value
    return table


assert set_if_absent({}, "a", 1) == {"a": 1}
assert set_if_absent({"a": 5}, "a", 1) == {"a": 5}


def toggle_member(members, item):
    """Remove the item if present, otherwise add it."""
    if item in members:
        return members - {item}
    return members | {item}


assert toggle_member({1, 2}, 2) == {1}
assert toggle_member({1}, 3) == {1, 3}


def keys_with_highest_value(table):
    highest = max(table.values())
    return [k for k, v in table.items() if v == highest]


assert keys_with_highest_value({"a": 1, "b": 3}) == ["b"]
assert keys_with_highest_value({"a": 2, "b": 2}) == ["a", "b"]


def index_by_first_letter(words):
    index = {}
    for word in words:
        index[word[0]] = word
    return index


assert index_by_first_letter(["ant"]) == {"a": "ant"}
assert index_by_first_letter(["be", "go"]) == {"b": "be", "g": "go"}


def sets_overlap(first: set, second: set) -> bool:
    shared = first & second
    return len(shared) > 0


assert sets_overlap({1, 2}, {2, 3}) is True
assert sets_overlap({1}, {3}) is False


def share_of_total(counts, key):
    """Return the fraction of all counts under one key."""
    total = sum(counts.values())
    return counts[key] / total


assert share_of_total({"a": 1, "b": 3}, "a") == 0.25
assert share_of_total({"a": 2}, "a") == 1.0
