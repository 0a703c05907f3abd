"""Small functions on words and text."""


def first_letter(word):
    return word[0]


assert first_letter("cat") == "c"
assert first_letter("to") == "t"


def last_word(sentence: str) -> str:
    return sentence.split()[-1]


assert last_word("a big dog") == "dog"
assert last_word("hi") == "hi"


def count_words(text):
    return len(text.split())


assert count_words("one two three") == 3
assert count_words("") == 0


def reverse_text(text: str) -> str:
    return text[::-1]


assert reverse_text("abc") == "cba"
assert reverse_text("no") == "on"


def shout(text):
    """Upper-case the text and add an exclamation mark."""
    return text.upper() + "!"


assert shout("hi") == "HI!"
assert shout("Stop") == "STOP!"


def full_name(first: str, last: str) -> str:
    return first + " " + last


assert full_name("Ann", "Lee") == "Ann Lee"
assert full_name("Bo", "Wu") == "Bo Wu"


def initials(name):
    return "".join(part[0] for part in name.split())


assert initials("Ann Lee") == "AL"
assert initials("Max") == "M"


def drop_first_char(text):
    return text[1:]


assert drop_first_char("cart") == "art"
assert drop_first_char("a") == ""


def drop_last_char(text: str) -> str:
    return text[:-1]


assert drop_last_char("cart") == "car"
assert drop_last_char("a") == ""


def repeat_text(text, times):
    return text * times


assert repeat_text("ab", 3) == "ababab"
assert repeat_text("x", 0) == ""


def add_prefix(word, prefix):
    return prefix + word


assert add_prefix("do", "un") == "undo"
assert add_prefix("run", "re") == "rerun"


def add_extension(name: str, extension: str) -> str:
    return name + "." + extension


assert add_extension("notes", "txt") == "notes.txt"
assert add_extension("a", "py") == "a.py"


def email_domain(email):
    return email.split("@")[1]


assert email_domain("ann@a.org") == "a.org"
assert email_domain("b@c.net") == "c.net"


def count_vowels(word):
    return sum(1 for ch in word.lower() if ch in "aeiou")


assert count_vowels("Apple") == 2
assert count_vowels("sky") == 0


def remove_vowels(word):
    return "".join(ch for ch in word if ch not in "aeiou")


assert remove_vowels("table") == "tbl"
assert remove_vowels("sky") == "sky"


def longer_word(first, second):
    """Return the longer word, or the first on a tie."""
    if len(second) > len(first):
        return second
    return first


assert longer_word("a", "be") == "be"
assert longer_word("up", "on") == "up"
assert longer_word("sun", "to") == "sun"


def pluralize(word: str, count: int) -> str:
    if count == 1:
        return word
    return word + "s"


assert pluralize("cat", 1) == "cat"
assert pluralize("cat", 2) == "cats"
assert pluralize("dog", 0) == "dogs"


def truncate_with_dots(text, limit):
    if len(text) <= limit:
        return text
    return text[:limit] + "..."


assert truncate_with_dots("hello", 3) == "hel..."
assert truncate_with_dots("hey", 3) == "hey"


def capitalize_first(text: str) -> str:
    return text[0].upper() + text[1:]


assert capitalize_first("hello") == "Hello"
assert capitalize_first("my TV") == "My TV"


def middle_char(word):
    return word[len(word) // 2]


assert middle_char("cat") == "a"
assert middle_char("house") == "u"


def indent_line(line: str, spaces: int) -> str:
    return " " * spaces + line


assert indent_line("x", 2) == "  x"
assert indent_line("go", 0) == "go"


def underline_title(title):
    line = "-" * len(title)
    return title + "\n" + line


assert underline_title("Hi") == "Hi\n--"
assert underline_title("A") == "A\n-"


def count_leading_spaces(line):
    stripped = line.lstrip()
    return len(line) - len(stripped)


assert count_leading_spaces("  a ") == 2
assert count_leading_spaces("ab") == 0


def count_capitals(text: str) -> int:
    count = 0
    for ch in text:
        count += ch.isupper()
    return count


assert count_capitals("New York") == 2
assert count_capitals("abc") == 0


def words_longer_than(text, length):
    words = text.split()
    return [word for word in words if len(word) > length]


assert words_longer_than("a to the", 2) == ["the"]
assert words_longer_than("go on", 1) == ["go", "on"]


def mask_all_but_last_four(text):
    hidden = len(text) - 4
    return "*" * hidden + text[-4:]


assert mask_all_but_last_four("1234567") == "***4567"
assert mask_all_but_last_four("abcd") == "abcd"


def ensure_trailing_slash(path: str) -> str:
    if not path.endswith("/"):
        return path + "/"
    return path


assert ensure_trailing_slash("docs") == "docs/"
assert ensure_trailing_slash("src/") == "src/"


def letter_position(letter):
    """Position in the alphabet, counting from one."""
    return ord(letter.lower()) - ord("a") + 1


assert letter_position("a") == 1
assert letter_position("C") == 3


def double_letters(word):
    result = ""
    for letter in word:
        result += letter * 2
    return result


assert double_letters("ab") == "aabb"
assert double_letters("x") == "xx"


def remove_word(sentence, unwanted):
    """Leave out every occurrence of one word."""
    kept = [w for w in sentence.split() if w != unwanted]
    return " ".join(kept)


assert remove_word("a big dog", "big") == "a dog"
assert remove_word("go on", "up") == "go on"
