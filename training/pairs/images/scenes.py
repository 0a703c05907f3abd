"""What charts and pages have in common: a scene that can be drawn in two versions, and words to fill it with."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

Draw = Callable[[], tuple[bytes, bytes]]
"""Both versions, as PNGs."""


class Scene(NamedTuple):
    """`source` names the chart or page, and decides the split."""

    question: str
    answers: tuple[str, str]
    draw: Draw
    source: str = ""


class Topic(NamedTuple):
    noun: str
    names: list[str]
    measures: list[str]


TOPICS = [
    Topic(noun, names.split(), measures.split())
    for noun, names, measures in (
        ("fruit", "Apple Pear Plum Mango Lemon Lime Peach Melon Grape Kiwi Fig Cherry", "Sales Harvest Exports Stock"),
        ("city", "Paris Rome Oslo Lima Cairo Tokyo Delhi Seoul Berlin Dublin Quito Perth", "Visitors Flights Hotels"),
        ("animal", "Cat Dog Fox Owl Bear Wolf Deer Goat Horse Sheep Tiger Zebra", "Sightings Rescues Births"),
        ("sport", "Golf Judo Rugby Polo Chess Tennis Boxing Hockey Rowing Diving Darts Skiing", "Medals Members Clubs"),
        ("metal", "Iron Gold Zinc Tin Lead Steel Copper Silver Nickel Cobalt Brass Bronze", "Output Price Imports"),
        ("service", "Auth Search Cart Mail Cache Queue Proxy Feed Chat Maps Video Login", "Errors Latency Alerts"),
        ("country", "Peru Chile Japan Kenya Spain Italy India Ghana Nepal Cuba Egypt Canada", "Patents Startups Parks"),
        ("tree", "Oak Elm Ash Pine Birch Maple Cedar Beech Alder Larch Willow Spruce", "Height Age Seedlings"),
    )
]
COLOURS = ["#4e79a7", "#f28e2b", "#e15759", "#59a14f", "#b07aa1", "#76b7b2", "#edc948", "#9c755f", "#ff9da7"]


def two(chance: Random, options: range) -> tuple[int, int]:
    first, second = chance.sample(options, 2)
    return first, second


def texts(values: tuple[object, object]) -> tuple[str, str]:
    return str(values[0]), str(values[1])
