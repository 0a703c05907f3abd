"""Scores, boards, dice and cards."""


def health_after_hit(health: int, damage: int) -> int:
    return max(0, health - damage)


assert health_after_hit(10, 3) == 7
assert health_after_hit(5, 9) == 0


def heal_player(health, amount, max_health):
    health += amount
    return min(health, max_health)


assert heal_player(50, 20, 100) == 70
assert heal_player(90, 20, 100) == 100


def is_alive(health: int) -> bool:
    return health > 0


assert is_alive(1) is True
assert is_alive(0) is False


def lose_one_life(lives):
    if lives > 0:
        return lives - 1
    return 0


assert lose_one_life(3) == 2
assert lose_one_life(1) == 0
assert lose_one_life(0) == 0


def critical_damage(damage, is_critical):
    """A critical hit does double damage."""
    if is_critical:
        return damage * 2
    return damage


assert critical_damage(7, True) == 14
assert critical_damage(7, False) == 7


def can_cast_spell(mana, cost):
    return mana >= cost


assert can_cast_spell(5, 5) is True
assert can_cast_spell(4, 5) is False
assert can_cast_spell(9, 5) is True


def next_player(current: int, players: int) -> int:
    return (current + 1) % players


assert next_player(0, 4) == 1
assert next_player(3, 4) == 0


def dice_total(rolls):
    return sum(rolls)


assert dice_total([3, 4]) == 7
assert dice_total([6, 6, 1]) == 13


def rolled_doubles(first, second):
    return first == second


assert rolled_doubles(4, 4) is True
assert rolled_doubles(2, 5) is False
assert rolled_doubles(6, 1) is False


def count_sixes(rolls: list) -> int:
    return rolls.count(6)


assert count_sixes([6, 2, 6]) == 2
assert count_sixes([1, 5]) == 0


def is_blackjack_bust(hand):
    """A hand over 21 is bust."""
    return sum(hand) > 21


assert is_blackjack_bust([10, 11]) is False
assert is_blackjack_bust([10, 10, 2]) is True


def cards_per_player(cards, players):
    return cards // players


assert cards_per_player(52, 4) == 13
assert cards_per_player(52, 5) == 10


def cards_left_in_deck(deck, players, hand_size):
    dealt = players * hand_size
    return deck - dealt


assert cards_left_in_deck(52, 4, 5) == 32
assert cards_left_in_deck(40, 3, 7) == 19


def league_points(wins: int, draws: int) -> int:
    """Give three points for a win and one for a draw."""
    return wins * 3 + draws


assert league_points(4, 2) == 14
assert league_points(0, 5) == 5


def goal_difference(scored, conceded):
    return scored - conceded


assert goal_difference(7, 3) == 4
assert goal_difference(1, 4) == -3


def basketball_points(free_throws, twos, threes):
    return free_throws + 2 * twos + 3 * threes


assert basketball_points(1, 4, 2) == 15
assert basketball_points(3, 1, 5) == 20


def match_winner(home, away):
    if home == away:
        return "draw"
    return "home" if home > away else "away"


assert match_winner(2, 1) == "home"
assert match_winner(1, 1) == "draw"
assert match_winner(0, 3) == "away"


def is_new_high_score(score: int, best: int) -> bool:
    return score > best


assert is_new_high_score(11, 10) is True
assert is_new_high_score(10, 10) is False
assert is_new_high_score(3, 10) is False


def best_lap_time(laps):
    return min(laps)


assert best_lap_time([62, 58, 60]) == 58
assert best_lap_time([45, 50]) == 45


def cell_index(row, column, width):
    return row * width + column


assert cell_index(2, 1, 3) == 7
assert cell_index(1, 4, 8) == 12


def cell_position(index: int, width: int) -> tuple:
    row = index // width
    column = index % width
    return (row, column)


assert cell_position(7, 3) == (2, 1)
assert cell_position(12, 8) == (1, 4)


def is_on_board(position, size):
    return 0 <= position < size


assert is_on_board(0, 8) is True
assert is_on_board(8, 8) is False
assert is_on_board(-1, 8) is False


def advance_token(position, roll, squares):
    """Move forward, wrapping around the board."""
    return (position + roll) % squares


assert advance_token(38, 5, 40) == 3
assert advance_token(4, 6, 40) == 10


def rook_attacks(row1, col1, row2, col2):
    return row1 == row2 or col1 == col2


assert rook_attacks(1, 2, 1, 7) is True
assert rook_attacks(1, 2, 5, 2) is True
assert rook_attacks(1, 2, 3, 4) is False


def guess_hint(guess: int, secret: int) -> str:
    if guess == secret:
        return "correct"
    return "too low" if guess < secret else "too high"


assert guess_hint(3, 5) == "too low"
assert guess_hint(5, 5) == "correct"
assert guess_hint(8, 5) == "too high"


def experience_needed(current, target):
    return max(target - current, 0)


assert experience_needed(70, 100) == 30
assert experience_needed(120, 100) == 0


def combo_score(hits, multiplier):
    score = 0
    for points in hits:
        score += points * multiplier
    return score


assert combo_score([10, 5], 3) == 45
assert combo_score([4], 5) == 20


def knockout_matches(teams: int) -> int:
    return teams - 1


assert knockout_matches(8) == 7
assert knockout_matches(16) == 15


def bounce_velocity(velocity, hit_wall):
    if hit_wall:
        return -velocity
    return velocity


assert bounce_velocity(4, True) == -4
assert bounce_velocity(3, False) == 3


def hanoi_moves(disks):
    return 2**disks - 1


assert hanoi_moves(3) == 7
assert hanoi_moves(5) == 31
