"""The arithmetic of micro-batches, and of sums that have the same bits in any order."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.runtime.exact import move_gradients_to_grid
from hvdtrain.runtime.gradients.cut import Cut

SAMPLES = st.integers(2, 300)


def rows_of_each(cut):
    return [cut.rows_of_micro_batch(number) for number in range(cut.count)]


def sizes(cut):
    return [rows.stop - rows.start for rows in rows_of_each(cut)]


@given(SAMPLES, SAMPLES, st.booleans(), st.integers(1, 12))
def test_every_micro_batch_is_dealt_once_and_as_evenly_as_can_be(samples, size, trains_batch_norm, ranks):
    cut = Cut.at(samples, size, trains_batch_norm=trains_batch_norm)
    assert sum(sizes(cut)) == samples and cut.minimum <= min(sizes(cut)) >= max(sizes(cut)) - 1
    assert max(sizes(cut)) <= max(size, 2 * cut.minimum - 1) and cut.is_repeatable
    of_ranks = [cut.numbers_of(rank, ranks) for rank in range(ranks)]
    assert [number for numbers in of_ranks for number in numbers] == list(range(cut.count))
    assert max(map(len, of_ranks)) - min(map(len, of_ranks)) <= 1 and 0 in of_ranks[0]
    assert max(rows.stop - rows.start for rows in map(cut.rows_of, of_ranks)) <= cut.largest_rank_batch(ranks)


@given(SAMPLES, st.integers(1, 400))
def test_nothing_takes_batch_norm_under_16_samples_unasked(samples, count):
    cut = Cut.at(samples, samples, trains_batch_norm=True).recounted(count)
    assert cut.is_repeatable
    while cut:
        assert min(sizes(cut)) >= min(16, samples)
        cut = cut.halved(step=1)


@given(SAMPLES, SAMPLES)
def test_a_halved_cut_leaves_each_rank_its_rows_and_a_fixed_one_is_never_halved(samples, size):
    assert Cut.at(samples, size, is_fixed=True).halved(step=3) is None
    cut = Cut.at(samples, size)
    if finer := cut.halved(step=3):
        assert {rows.start for rows in rows_of_each(cut)} <= {rows.start for rows in rows_of_each(finer)}
        assert max(sizes(finer)) < max(sizes(cut)) and finer.changed_at == (3,) and not finer.is_repeatable


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_gradients_of_very_different_sizes_sum_to_the_same_bits_in_any_order(dtype):
    torch.manual_seed(0)
    gradients = list((torch.randn(8, 10_000) * 10 ** (-15 * torch.rand(8, 10_000)) / 4).to(dtype))

    def sums():
        return [sum(each.double() for each in order) for order in (gradients, reversed(gradients))]

    before, other_way = sums()
    assert not torch.equal(before, other_way)
    move_gradients_to_grid(gradients)
    assert torch.equal(*sums())
    torch.testing.assert_close(sums()[0], before, rtol=0, atol=max(1e-13, 4 * torch.finfo(dtype).eps))
