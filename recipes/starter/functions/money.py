"""Interest, wages, budgets and bank accounts."""


def dollars_to_cents(dollars: int) -> int:
    return dollars * 100


assert dollars_to_cents(3) == 300
assert dollars_to_cents(12) == 1200


def cents_to_dollars(cents):
    return cents / 100


assert cents_to_dollars(250) == 2.5
assert cents_to_dollars(700) == 7


def net_profit(revenue, costs):
    return revenue - costs


assert net_profit(100, 60) == 40
assert net_profit(30, 50) == -20


def simple_interest(principal, percent, years):
    yearly = principal * percent / 100
    return yearly * years


assert simple_interest(1000, 5, 2) == 100
assert simple_interest(50, 3, 3) == 4.5


def compound_balance(balance, rate, years):
    for _ in range(years):
        balance += balance * rate
    return balance


assert compound_balance(100, 0.5, 2) == 225
assert compound_balance(80, 0.25, 1) == 100


def monthly_salary(annual_salary: float) -> float:
    return annual_salary / 12


assert monthly_salary(24000) == 2000
assert monthly_salary(1206) == 100.5


def annual_rent(monthly_rent):
    return monthly_rent * 12


assert annual_rent(500) == 6000
assert annual_rent(100) == 1200


def gross_wage(hours: int, hourly_rate: int) -> int:
    return hours * hourly_rate


assert gross_wage(8, 15) == 120
assert gross_wage(3, 20) == 60


def overtime_hours(hours_worked):
    """Return the hours worked beyond forty."""
    return max(0, hours_worked - 40)


assert overtime_hours(45) == 5
assert overtime_hours(30) == 0


def balance_after_deposit(balance, amount):
    return balance + amount


assert balance_after_deposit(100, 25) == 125
assert balance_after_deposit(-10, 30) == 20


def withdraw_if_covered(balance: int, amount: int) -> int:
    if amount > balance:
        return balance
    return balance - amount


assert withdraw_if_covered(100, 30) == 70
assert withdraw_if_covered(50, 50) == 0
assert withdraw_if_covered(20, 30) == 20


def is_overdrawn(balance: float) -> bool:
    return balance < 0


assert is_overdrawn(-1) is True
assert is_overdrawn(0) is False


def is_within_budget(spent, budget):
    return spent <= budget


assert is_within_budget(50, 50) is True
assert is_within_budget(51, 50) is False
assert is_within_budget(20, 50) is True


def budget_left(budget, expenses):
    spent = sum(expenses)
    return budget - spent


assert budget_left(100, [20, 30]) == 50
assert budget_left(40, []) == 40


def bill_per_person(bill, people):
    return bill / people


assert bill_per_person(90, 3) == 30
assert bill_per_person(10, 4) == 2.5


def tip_amount(bill: float, percent: float) -> float:
    return bill * percent / 100


assert tip_amount(200, 15) == 30
assert tip_amount(25, 10) == 2.5


def income_after_tax(income, tax_percent):
    tax = income * tax_percent / 100
    return income - tax


assert income_after_tax(1000, 20) == 800
assert income_after_tax(50, 5) == 47.5


def net_worth(assets, debts):
    return sum(assets) - sum(debts)


assert net_worth([50, 70], [20, 10]) == 90
assert net_worth([10], [25]) == -15


def convert_currency(amount, rate):
    return amount * rate


assert convert_currency(10, 1.5) == 15
assert convert_currency(8, 0.25) == 2


def months_to_save(goal: int, monthly: int) -> int:
    """Round up to whole months."""
    return (goal + monthly - 1) // monthly


assert months_to_save(100, 25) == 4
assert months_to_save(101, 25) == 5


def dollars_and_cents(cents):
    dollars = cents // 100
    return (dollars, cents % 100)


assert dollars_and_cents(250) == (2, 50)
assert dollars_and_cents(99) == (0, 99)


def transfer_funds(source, target, amount):
    source -= amount
    target += amount
    return (source, target)


assert transfer_funds(100, 20, 30) == (70, 50)
assert transfer_funds(9, 4, 2) == (7, 6)


def capped_fee(fee: int, cap: int) -> int:
    return min(fee, cap)


assert capped_fee(30, 25) == 25
assert capped_fee(10, 25) == 10


def profit_margin_percent(profit, revenue):
    if revenue == 0:
        return 0
    return 100 * profit / revenue


assert profit_margin_percent(25, 200) == 12.5
assert profit_margin_percent(5, 0) == 0


def share_gain(bought_at, sold_at, shares):
    return (sold_at - bought_at) * shares


assert share_gain(10, 15, 4) == 20
assert share_gain(8, 6, 3) == -6


def insurance_payout(claim, deductible):
    """Pay the part of the claim above the deductible."""
    if claim < deductible:
        return 0
    return claim - deductible


assert insurance_payout(500, 200) == 300
assert insurance_payout(100, 200) == 0


def taxi_fare(base_fare: int, km: int, per_km: int) -> int:
    return base_fare + km * per_km


assert taxi_fare(3, 5, 2) == 13
assert taxi_fare(4, 2, 3) == 10


def quarters_to_cents(quarters):
    return quarters * 25


assert quarters_to_cents(3) == 75
assert quarters_to_cents(4) == 100


def total_deposits(transactions: list) -> int:
    """Add up the positive transactions."""
    return sum(t for t in transactions if t > 0)


assert total_deposits([5, -3, 1]) == 6
assert total_deposits([-4]) == 0


def yearly_depreciation(cost, salvage, years):
    loss = cost - salvage
    return loss / years


assert yearly_depreciation(1000, 200, 4) == 200
assert yearly_depreciation(20, 5, 2) == 7.5
