"""Small functions on stock, carts and orders."""


def order_line_total(price: int, quantity: int) -> int:
    return price * quantity


assert order_line_total(4, 3) == 12
assert order_line_total(9, 1) == 9


def is_in_stock(quantity):
    return quantity > 0


assert is_in_stock(1) is True
assert is_in_stock(0) is False


def stock_after_sale(stock, sold):
    return stock - sold


assert stock_after_sale(10, 3) == 7
assert stock_after_sale(5, 5) == 0


def stock_after_delivery(stock, boxes, per_box):
    return stock + boxes * per_box


assert stock_after_delivery(4, 2, 6) == 16
assert stock_after_delivery(7, 0, 6) == 7


def can_fill_order(stock, ordered):
    return stock >= ordered


assert can_fill_order(5, 5) is True
assert can_fill_order(4, 5) is False
assert can_fill_order(9, 5) is True


def units_to_reorder(stock, target):
    return max(target - stock, 0)


assert units_to_reorder(3, 10) == 7
assert units_to_reorder(12, 10) == 0


def eggs_in_dozens(dozens: int) -> int:
    return dozens * 12


assert eggs_in_dozens(1) == 12
assert eggs_in_dozens(3) == 36


def full_cartons(items, per_carton):
    return items // per_carton


assert full_cartons(14, 6) == 2
assert full_cartons(18, 6) == 3


def loose_items_after_packing(items, per_box):
    return items % per_box


assert loose_items_after_packing(14, 4) == 2
assert loose_items_after_packing(12, 6) == 0


def sold_out_products(stock: dict) -> list:
    return [name for name, left in stock.items() if left == 0]


assert sold_out_products({"tea": 0, "jam": 1}) == ["tea"]
assert sold_out_products({"egg": 4}) == []


def products_within_budget(prices, budget):
    return [k for k, price in prices.items() if price <= budget]


assert products_within_budget({"tea": 3, "jam": 5}, 3) == ["tea"]
assert products_within_budget({"egg": 1}, 2) == ["egg"]


def cart_subtotal(lines):
    return sum(price * quantity for price, quantity in lines)


assert cart_subtotal([(2, 3), (5, 1)]) == 11
assert cart_subtotal([]) == 0


def is_on_sale(price: int, regular_price: int) -> bool:
    return price < regular_price


assert is_on_sale(8, 10) is True
assert is_on_sale(10, 10) is False


def shelf_capacity(shelves, per_shelf):
    return shelves * per_shelf


assert shelf_capacity(3, 8) == 24
assert shelf_capacity(1, 5) == 5


def available_stock(on_hand, reserved, damaged):
    return on_hand - reserved - damaged


assert available_stock(20, 5, 2) == 13
assert available_stock(6, 0, 1) == 5


def next_order_number(numbers: list[int]) -> int:
    return max(numbers) + 1


assert next_order_number([3, 9, 5]) == 10
assert next_order_number([1]) == 2


def parcel_weight(item_weights, box_weight):
    return sum(item_weights) + box_weight


assert parcel_weight([2, 3], 1) == 6
assert parcel_weight([], 2) == 2


def can_return_item(days, limit, has_receipt):
    """Returns need a receipt and must be within the limit."""
    return has_receipt and days <= limit


assert can_return_item(30, 30, True) is True
assert can_return_item(31, 30, True) is False
assert can_return_item(5, 30, False) is False


def cheapest_two_prices(prices):
    return sorted(prices)[:2]


assert cheapest_two_prices([9, 2, 5]) == [2, 5]
assert cheapest_two_prices([4, 1]) == [1, 4]


def shipping_charge(subtotal, free_from, fee):
    if subtotal >= free_from:
        return 0
    return fee


assert shipping_charge(50, 50, 5) == 0
assert shipping_charge(49, 50, 5) == 5
assert shipping_charge(80, 50, 5) == 0


def three_for_two_total(price: int, quantity: int) -> int:
    """Every third item is free."""
    free = quantity // 3
    return (quantity - free) * price


assert three_for_two_total(5, 3) == 10
assert three_for_two_total(4, 2) == 8
assert three_for_two_total(2, 7) == 10


def total_after_voucher(total, voucher):
    if voucher > total:
        return 0
    return total - voucher


assert total_after_voucher(30, 10) == 20
assert total_after_voucher(5, 10) == 0


def add_to_cart(cart, product, quantity):
    cart[product] = cart.get(product, 0) + quantity
    return cart


assert add_to_cart({}, "tea", 2) == {"tea": 2}
assert add_to_cart({"tea": 1}, "tea", 3) == {"tea": 4}


def count_cart_units(cart: dict) -> int:
    units = 0
    for quantity in cart.values():
        units += quantity
    return units


assert count_cart_units({"tea": 2, "jam": 3}) == 5
assert count_cart_units({}) == 0


def basket_price(basket, prices):
    total = 0
    for product in basket:
        total += prices[product]
    return total


assert basket_price(["tea", "tea"], {"tea": 3}) == 6
assert basket_price([], {"tea": 3}) == 0


def stock_label(quantity: int) -> str:
    if quantity > 0:
        return "in stock"
    return "sold out"


assert stock_label(1) == "in stock"
assert stock_label(0) == "sold out"


def customers_ahead(queue, customer):
    """Count the people before the customer, or -1."""
    if customer not in queue:
        return -1
    return queue.index(customer)


assert customers_ahead(["Al", "Bo"], "Bo") == 1
assert customers_ahead(["Al"], "Cy") == -1


def multipack_saving(single_price, count, pack_price):
    separately = single_price * count
    return separately - pack_price


assert multipack_saving(2, 6, 10) == 2
assert multipack_saving(3, 4, 12) == 0


def stamps_until_reward(stamps: int, per_card: int) -> int:
    """Count the stamps missing from the current card."""
    on_card = stamps % per_card
    return per_card - on_card


assert stamps_until_reward(7, 10) == 3
assert stamps_until_reward(12, 10) == 8


def gift_wrapped_price(price, wrap_fee, is_gift):
    if is_gift:
        return price + wrap_fee
    return price


assert gift_wrapped_price(20, 3, True) == 23
assert gift_wrapped_price(20, 3, False) == 20
