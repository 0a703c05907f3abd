"""Charts that are drawn twice, with one value or label changed. Axes are fixed, so that nothing else moves.

The `large` kinds can be read by a tiny model. In the others, finding the answer's text does not find the image.
"""

import io
from collections.abc import Callable
from random import Random
from typing import TypeVar

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxagent.training.pairs.images.scenes import COLOURS, TOPICS, Draw, Scene, texts, two

T = TypeVar("T")

_PIXELS, _DPI = 512, 100


def large_number(chance: Random) -> Scene:
    """A dashboard's tile."""
    measure, colour = chance.choice(chance.choice(TOPICS).measures), chance.choice(COLOURS)
    values, history = two(chance, range(10, 100)), [chance.uniform(0.05, 0.25) for _ in range(12)]

    def paint(axes: Axes, version: int) -> None:
        axes.set(xlim=(0, 11), ylim=(0, 1))
        axes.set_axis_off()
        axes.fill_between(range(12), history, color=colour)
        axes.text(5.5, 0.9, measure, size=36, ha="center")
        axes.text(5.5, 0.42, str(values[version]), size=120, ha="center", weight="bold")

    return Scene("What number is shown?", texts(values), _drawn(paint, (0.05, 0.05, 0.9, 0.9)))


def large_title(chance: Random) -> Scene:
    titles, colour = chance.sample(chance.choice(TOPICS).names, 2), chance.choice(COLOURS)
    values = [chance.randrange(10, 100) for _ in range(6)]

    def paint(axes: Axes, version: int) -> None:
        axes.plot(range(1, 7), values, color=colour, linewidth=5, marker="o", markersize=10)
        axes.tick_params(labelsize=14)
        axes.set_title(titles[version], size=56, weight="bold", y=1.06)

    return Scene("What is the title of the chart?", (titles[0], titles[1]), _drawn(paint, (0.12, 0.1, 0.82, 0.62)))


def large_bars(chance: Random) -> Scene:
    names, colours = chance.sample(chance.choice(TOPICS).names, 3), chance.sample(COLOURS, 3)
    values, changed = chance.sample(range(10, 100), 4), chance.randrange(3)
    versions = values[changed], values.pop()

    def paint(axes: Axes, version: int) -> None:
        bars = axes.bar(names, _with(values, changed, versions[version]), color=colours)
        axes.bar_label(bars, size=48, weight="bold")
        axes.set(ylim=(0, 125), yticks=[])
        axes.tick_params(labelsize=26)
        axes.spines[["left", "top", "right"]].set_visible(False)

    question = f"What is the value of {names[changed]}?"
    return Scene(question, texts(versions), _drawn(paint, (0.02, 0.14, 0.96, 0.84)))


def bars(chance: Random) -> Scene:
    """The value is read from the axis."""
    topic, count, step = chance.choice(TOPICS), chance.randint(6, 9), chance.choice((1, 5, 10, 20))
    names, measure, colour = chance.sample(topic.names, count), chance.choice(topic.measures), chance.choice(COLOURS)
    levels = range(step, 10 * step, step)
    values, changed, versions = chance.choices(levels, k=count), chance.randrange(count), two(chance, levels)

    def paint(axes: Axes, version: int) -> None:
        axes.barh(names, _with(values, changed, versions[version]), color=colour)
        axes.set(xlim=(0, 10 * step), xticks=range(0, 11 * step, step), title=f"{measure} by {topic.noun}")
        axes.grid(axis="x")
        axes.set_axisbelow(True)

    return Scene(f"What is the value of {names[changed]}?", texts(versions), _drawn(paint, (0.16, 0.08, 0.79, 0.84)))


def lines(chance: Random) -> Scene:
    """Each series keeps to levels of its own, so that no marker hides another."""
    topic, start, step = chance.choice(TOPICS), chance.randint(2005, 2018), chance.choice((1, 5, 10))
    names, colours, measure = chance.sample(topic.names, 3), chance.sample(COLOURS, 3), chance.choice(topic.measures)
    years = [chance.sample(range(step, 10 * step, step), 4) for _ in range(7)]
    series, year = chance.randrange(3), chance.randrange(7)
    versions = years[year][series], years[year][3]

    def paint(axes: Axes, version: int) -> None:
        for index, (name, colour) in enumerate(zip(names, colours, strict=True)):
            values = [levels[index] for levels in years]
            values = _with(values, year, versions[version]) if index == series else values
            axes.plot(range(start, start + 7), values, color=colour, marker="os^"[index], label=name)
        axes.set(ylim=(0, 10 * step), yticks=range(0, 11 * step, step), ylabel=measure)
        axes.grid(alpha=0.5)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1.01), ncols=3)

    question = f"What is the value of {names[series]} in {start + year}?"
    return Scene(question, texts(versions), _drawn(paint, (0.13, 0.08, 0.82, 0.81)))


def heatmap(chance: Random) -> Scene:
    """Both answers also stand in other cells."""
    topic, days = chance.choice(TOPICS), ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
    names, measure = chance.sample(topic.names, 7), chance.choice(topic.measures)
    palette = chance.choice(("Blues", "Greens", "Oranges", "Purples"))
    values, versions = chance.choices(range(10, 100), k=49), two(chance, range(10, 100))
    changed, *decoys = chance.sample(range(49), 3)
    values[decoys[0]], values[decoys[1]] = versions

    def paint(axes: Axes, version: int) -> None:
        cells = _with(values, changed, versions[version])
        axes.pcolormesh([cells[row : row + 7] for row in range(0, 49, 7)], cmap=palette, vmin=0, vmax=170)
        axes.set_xticks([column + 0.5 for column in range(7)], days)
        axes.set_yticks([row + 0.5 for row in range(7)], names)
        axes.set_title(measure)
        for index, value in enumerate(cells):
            axes.text(index % 7 + 0.5, index // 7 + 0.5, str(value), ha="center", va="center")

    question = f"What is the value of {names[changed // 7]} on {days[changed % 7]}?"
    return Scene(question, texts(versions), _drawn(paint, (0.16, 0.08, 0.8, 0.84)))


def pie(chance: Random) -> Scene:
    """Two labels of the legend trade places."""
    topic = chance.choice(TOPICS)
    names, colours, measure = chance.sample(topic.names, 5), chance.sample(COLOURS, 5), chance.choice(topic.measures)
    largest, other = two(chance, range(5))
    shares = _with(chance.choices(range(8, 21), k=5), largest, chance.randint(30, 40))
    labels = names, _with(_with(names, largest, names[other]), other, names[largest])

    def paint(axes: Axes, version: int) -> None:
        axes.pie(shares, colors=colours, wedgeprops={"edgecolor": "white"})
        # A fixed width, or the legend would shift with its longest name.
        axes.legend(labels[version], loc="center left", bbox_to_anchor=(0.95, 0, 0.42, 1), mode="expand", fontsize=12)
        axes.set_title(f"{measure} by {topic.noun}")

    question = f"Which {topic.noun} has the largest share?"
    return Scene(question, (names[largest], names[other]), _drawn(paint, (0, 0.12, 0.72, 0.72)))


def _with(values: list[T], index: int, value: T) -> list[T]:
    return [*values[:index], value, *values[index + 1 :]]


def _drawn(paint: Callable[[Axes, int], None], frame: tuple[float, float, float, float]) -> Draw:
    def png(version: int) -> bytes:
        with matplotlib.style.context("default"):  # Not the user's matplotlibrc: a seed gives the same charts.
            figure, file = Figure((_PIXELS / _DPI, _PIXELS / _DPI), _DPI), io.BytesIO()
            paint(figure.add_axes(frame), version)
            figure.savefig(file, format="png", metadata={"Software": None})
        return file.getvalue()

    return lambda: (png(0), png(1))
