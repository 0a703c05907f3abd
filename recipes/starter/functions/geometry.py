"""Areas, lengths, angles and points."""


def rectangle_area(width, height):
    return width * height


assert rectangle_area(3, 4) == 12
assert rectangle_area(5, 7) == 35


def rectangle_perimeter(width, height):
    return 2 * (width + height)


assert rectangle_perimeter(3, 4) == 14
assert rectangle_perimeter(5, 1) == 12


def square_area(side: int) -> int:
    return side * side


assert square_area(3) == 9
assert square_area(5) == 25


def square_perimeter(side):
    return 4 * side


assert square_perimeter(3) == 12
assert square_perimeter(5) == 20


def triangle_area(base: float, height: float) -> float:
    return base * height / 2


assert triangle_area(3, 5) == 7.5
assert triangle_area(6, 4) == 12


def triangle_perimeter(a, b, c):
    return a + b + c


assert triangle_perimeter(3, 4, 5) == 12
assert triangle_perimeter(5, 5, 8) == 18


def cube_volume(side):
    return side**3


assert cube_volume(2) == 8
assert cube_volume(4) == 64


def cube_surface_area(side: int) -> int:
    return 6 * side**2


assert cube_surface_area(1) == 6
assert cube_surface_area(3) == 54


def box_volume(length, width, height):
    return length * width * height


assert box_volume(2, 3, 4) == 24
assert box_volume(5, 2, 7) == 70


def trapezoid_area(top, bottom, height):
    bases = top + bottom
    return bases * height / 2


assert trapezoid_area(3, 5, 4) == 16
assert trapezoid_area(2, 3, 3) == 7.5


def circle_diameter(radius):
    return 2 * radius


assert circle_diameter(3) == 6
assert circle_diameter(5) == 10


def circle_radius(diameter: float) -> float:
    return diameter / 2


assert circle_radius(10) == 5
assert circle_radius(7) == 3.5


def hypotenuse(a, b):
    return (a * a + b * b) ** 0.5


assert hypotenuse(3, 4) == 5
assert hypotenuse(5, 12) == 13


def third_angle(first, second):
    """Return the remaining angle of a triangle in degrees."""
    return 180 - first - second


assert third_angle(90, 30) == 60
assert third_angle(50, 60) == 70


def complementary_angle(angle: int) -> int:
    return 90 - angle


assert complementary_angle(30) == 60
assert complementary_angle(75) == 15


def is_acute_angle(degrees):
    return 0 < degrees < 90


assert is_acute_angle(1) is True
assert is_acute_angle(90) is False
assert is_acute_angle(0) is False


def interior_angle_sum(sides: int) -> int:
    return (sides - 2) * 180


assert interior_angle_sum(3) == 180
assert interior_angle_sum(6) == 720


def normalize_angle(degrees):
    return degrees % 360


assert normalize_angle(370) == 10
assert normalize_angle(-90) == 270


def manhattan_distance(x1, y1, x2, y2):
    dx = abs(x2 - x1)
    dy = abs(y2 - y1)
    return dx + dy


assert manhattan_distance(1, 2, 4, 6) == 7
assert manhattan_distance(5, 3, 1, 1) == 6


def midpoint(start: float, end: float) -> float:
    return (start + end) / 2


assert midpoint(2, 8) == 5
assert midpoint(3, 4) == 3.5


def line_slope(x1, y1, x2, y2):
    rise = y2 - y1
    run = x2 - x1
    return rise / run


assert line_slope(1, 2, 3, 8) == 3
assert line_slope(2, 5, 6, 3) == -0.5


def is_inside_circle(x, y, radius):
    """Points on the edge count as inside."""
    return x * x + y * y <= radius * radius


assert is_inside_circle(3, 4, 5) is True
assert is_inside_circle(4, 4, 5) is False
assert is_inside_circle(1, 2, 3) is True


def translate_point(x, y, dx, dy):
    return (x + dx, y + dy)


assert translate_point(1, 2, 3, 5) == (4, 7)
assert translate_point(5, 4, -1, 2) == (4, 6)


def scale_point(x: int, y: int, factor: int) -> tuple:
    return (x * factor, y * factor)


assert scale_point(2, 3, 4) == (8, 12)
assert scale_point(1, -2, 3) == (3, -6)


def is_equilateral(a: int, b: int, c: int) -> bool:
    return a == b and b == c


assert is_equilateral(3, 3, 3) is True
assert is_equilateral(3, 3, 4) is False
assert is_equilateral(4, 3, 3) is False


def overlap_length(start1, end1, start2, end2):
    start = max(start1, start2)
    end = min(end1, end2)
    return max(0, end - start)


assert overlap_length(1, 5, 3, 9) == 2
assert overlap_length(1, 2, 4, 6) == 0


def polygon_perimeter(sides):
    total = 0
    for side in sides:
        total += side
    return total


assert polygon_perimeter([3, 4, 5]) == 12
assert polygon_perimeter([2, 2, 2, 2]) == 8


def frame_area(outer_side, inner_side):
    outer = outer_side * outer_side
    inner = inner_side * inner_side
    return outer - inner


assert frame_area(5, 3) == 16
assert frame_area(4, 1) == 15


def longer_side(width: int, height: int) -> int:
    if width > height:
        return width
    return height


assert longer_side(7, 3) == 7
assert longer_side(2, 5) == 5


def pyramid_volume(base_area, height):
    """Return a third of the base area times the height."""
    return base_area * height / 3


assert pyramid_volume(9, 4) == 12
assert pyramid_volume(1.5, 5) == 2.5
