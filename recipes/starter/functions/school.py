"""Small functions on marks, classes and homework."""


def passed_exam(mark: int, pass_mark: int) -> bool:
    return mark >= pass_mark


assert passed_exam(50, 50) is True
assert passed_exam(49, 50) is False
assert passed_exam(80, 50) is True


def exam_percent(correct, questions):
    return 100 * correct / questions


assert exam_percent(15, 20) == 75.0
assert exam_percent(1, 8) == 12.5


def wrong_answer_count(questions, correct):
    return questions - correct


assert wrong_answer_count(20, 17) == 3
assert wrong_answer_count(5, 5) == 0


def average_mark(marks: list[int]) -> float:
    return sum(marks) / len(marks)


assert average_mark([60, 70, 80]) == 70.0
assert average_mark([4, 5]) == 4.5


def class_size(boys, girls):
    return boys + girls


assert class_size(12, 14) == 26
assert class_size(0, 9) == 9


def pupils_per_teacher(pupils: int, teachers: int) -> float:
    return pupils / teachers


assert pupils_per_teacher(60, 3) == 20.0
assert pupils_per_teacher(25, 2) == 12.5


def absent_pupils(roster, present):
    return [name for name in roster if name not in present]


assert absent_pupils(["Al", "Bo"], ["Al"]) == ["Bo"]
assert absent_pupils(["Cy"], ["Cy"]) == []


def count_failing(marks, pass_mark):
    return sum(1 for mark in marks if mark < pass_mark)


assert count_failing([40, 50, 60, 70], 50) == 1
assert count_failing([10, 20], 50) == 2


def everyone_passed(marks: list, pass_mark: int) -> bool:
    return min(marks) >= pass_mark


assert everyone_passed([50, 70], 50) is True
assert everyone_passed([49, 70], 50) is False
assert everyone_passed([80], 50) is True


def mark_with_bonus(mark, bonus):
    """Add the bonus, up to a mark of 100."""
    return min(mark + bonus, 100)


assert mark_with_bonus(80, 5) == 85
assert mark_with_bonus(98, 5) == 100


def mark_improvement(before, after):
    return after - before


assert mark_improvement(60, 75) == 15
assert mark_improvement(70, 65) == -5


def credits_still_needed(earned: int, required: int) -> int:
    return max(required - earned, 0)


assert credits_still_needed(90, 120) == 30
assert credits_still_needed(130, 120) == 0


def drop_lowest_mark(marks):
    return sorted(marks)[1:]


assert drop_lowest_mark([7, 3, 9]) == [7, 9]
assert drop_lowest_mark([5]) == []


def homework_is_late(handed_in_day, due_day):
    return handed_in_day > due_day


assert homework_is_late(6, 5) is True
assert homework_is_late(5, 5) is False


def pupils_without_group(pupils, group_size):
    return pupils % group_size


assert pupils_without_group(23, 4) == 3
assert pupils_without_group(20, 5) == 0


def sheets_to_print(pupils: int, pages: int, spare: int) -> int:
    return pupils * pages + spare


assert sheets_to_print(20, 3, 5) == 65
assert sheets_to_print(10, 2, 0) == 20


def next_school_year(year):
    return year + 1


assert next_school_year(3) == 4
assert next_school_year(9) == 10


def class_has_room(enrolled, capacity):
    return enrolled < capacity


assert class_has_room(29, 30) is True
assert class_has_room(30, 30) is False


def second_best_mark(marks: list[int]) -> int:
    return sorted(marks)[-2]


assert second_best_mark([70, 90, 60, 80]) == 80
assert second_best_mark([5, 3]) == 3


def graduation_year(start_year, course_years):
    return start_year + course_years


assert graduation_year(2020, 4) == 2024
assert graduation_year(2001, 3) == 2004


def pass_or_fail(mark, pass_mark):
    if mark >= pass_mark:
        return "pass"
    return "fail"


assert pass_or_fail(40, 40) == "pass"
assert pass_or_fail(39, 40) == "fail"
assert pass_or_fail(90, 40) == "pass"


def count_correct_answers(answers, key):
    correct = 0
    for i in range(len(key)):
        correct += answers[i] == key[i]
    return correct


assert count_correct_answers("abc", "abd") == 2
assert count_correct_answers("a", "b") == 0


def rank_in_class(mark: int, marks: list[int]) -> int:
    """The best mark has rank one."""
    better = [other for other in marks if other > mark]
    return len(better) + 1


assert rank_in_class(90, [70, 90, 80]) == 1
assert rank_in_class(70, [70, 90, 80]) == 3


def mark_after_late_penalty(mark, days, per_day):
    penalty = days * per_day
    return max(mark - penalty, 0)


assert mark_after_late_penalty(80, 2, 5) == 70
assert mark_after_late_penalty(10, 3, 5) == 0


def attendance_rate(present, absent):
    total = present + absent
    return present / total


assert attendance_rate(3, 1) == 0.75
assert attendance_rate(5, 0) == 1.0


def library_fine(days_kept, days_allowed, per_day):
    if days_kept <= days_allowed:
        return 0
    return (days_kept - days_allowed) * per_day


assert library_fine(17, 14, 2) == 6
assert library_fine(10, 14, 2) == 0


def points_to_reach_average(marks, target):
    """Mark needed next time to average the target."""
    needed = target * (len(marks) + 1)
    return needed - sum(marks)


assert points_to_reach_average([60, 70], 70) == 80
assert points_to_reach_average([50], 60) == 70


def essay_length_ok(essay: str, low: int, high: int) -> bool:
    words = len(essay.split())
    return low <= words <= high


assert essay_length_ok("a b", 2, 3) is True
assert essay_length_ok("a b c", 2, 3) is True
assert essay_length_ok("abc", 2, 3) is False


def curve_marks_to_100(marks):
    """Raise all marks equally so the best is 100."""
    boost = 100 - max(marks)
    return [mark + boost for mark in marks]


assert curve_marks_to_100([70, 90]) == [80, 100]
assert curve_marks_to_100([100, 40]) == [100, 40]


def count_absences(register):
    absences = 0
    for status in register:
        absences += status == "absent"
    return absences


assert count_absences(["absent", "here", "absent"]) == 2
assert count_absences(["here"]) == 0
