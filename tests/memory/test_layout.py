import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from hookline.memory.layout import Layout


def owners(layout):
    return [rank for rank in range(len(layout.bounds) - 1) for _ in layout.rows_of(rank)]


@given(st.integers(0, 300), st.integers(1, 64))
def test_the_default_partition_gives_out_equal_shares_until_none_is_left(rows, ranks):
    layout = Layout.of([rows], torch.int8, None, None, ranks)
    assert len(layout.bounds) == ranks + 1
    assert owners(layout) == [row // math.ceil(rows / ranks) for row in range(rows)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=64), st.data())
def test_a_sub_tensor_keeps_each_row_with_its_owner(counts, data):
    layout = Layout.of([sum(counts), 3], torch.int8, [5, 1], counts, len(counts))
    start = data.draw(st.integers(0, sum(counts) - 1))
    end = data.draw(st.integers(start + 1, sum(counts)))
    cut = layout.cut(layout.window([start, 1], [end, -1]))
    assert owners(layout) == [rank for rank, count in enumerate(counts) for _ in range(count)]
    assert owners(cut) == owners(layout)[start:end]
    assert (cut.shape, cut.offset) == ((end - start, 2), start * 5 + 1)
