import math
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookline.pages.plots import histogram_plot, line_plot

LABELS = {"title": "Title", "x_label": "x", "y_label": "y"}


def elements(svg, tag):
    return ElementTree.fromstring(svg).findall(f".//{{http://www.w3.org/2000/svg}}{tag}")


def markers(svg):
    return [(float(mark.get("cx")), float(mark.get("cy"))) for mark in elements(svg, "circle")]


def test_a_log_axis_spaces_powers_evenly():
    svg = line_plot({"a": [(1, 1), (10, 2), (100, 3)]}, log_x=True, **LABELS)
    (x0, y0), (x1, y1), (x2, y2) = markers(svg)
    assert x1 - x0 == pytest.approx(x2 - x1, abs=0.2)
    assert y0 - y1 == pytest.approx(y1 - y2, abs=0.2)
    assert y0 > y1


def test_text_stays_text():
    name = "</text><script>&\"'"
    svg = line_plot({name: [(0, 1)]}, title=name, x_label=name, y_label="\0\uffff", x_names=[name])
    assert [text.text for text in elements(svg, "text")].count(name) == 4
    assert not elements(svg, "script")


def test_points_that_the_axes_cannot_hold_are_left_out():
    points = [(1, 1), (2, math.nan), (3, 0), (4, None), (5, 2)]
    assert len(markers(line_plot({"a": points, "b": []}, log_y=True, **LABELS))) == 2


def test_a_long_series_has_no_markers():
    svg = line_plot({"a": [(step, 1 / step) for step in range(1, 500)]}, **LABELS)
    assert not markers(svg)
    assert len(elements(svg, "polyline")[0].get("points").split()) == 499


numbers = st.floats(-1e12, 1e12, allow_subnormal=False, width=64).map(lambda x: round(x, 12))


@given(st.lists(st.tuples(numbers, numbers), max_size=6), st.booleans(), st.booleans())
def test_every_marker_is_inside_the_picture(points, log_x, log_y):
    svg = line_plot({"a": points}, log_x=log_x, log_y=log_y, **LABELS)
    assert all(0 < x < 640 and 0 < y < 380 for x, y in markers(svg))


def test_bars_are_as_tall_as_their_counts():
    svg = histogram_plot([1e-3, 1e-2, 1e-1, 1], [10, 0, 40], log_x=True, **LABELS)
    small, empty, large = (float(bar.get("height")) for bar in elements(svg, "rect")[1:])
    assert (empty, large) == (0, pytest.approx(4 * small, abs=0.5))
