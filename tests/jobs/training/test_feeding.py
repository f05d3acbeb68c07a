import numpy as np
import pyarrow as pa
import pytest

from tensorspan import bridge
from tensorspan.bridge.internal import EpochOrder
from tensorspan.jobs._training.batches import read_batches


@pytest.mark.parametrize("size", [3, 64, 1001])
@pytest.mark.parametrize("block_size", [None, 10])
def test_stripes_give_each_row_once_from_a_ranks_own_run_and_the_same_batches_for_any_world(tmp_path, size, block_size):
    dataset = bridge.materialize(pa.table({"row": np.arange(size)}), tmp_path)

    def epoch(rank, world, start=0, number=0):
        order = EpochOrder(size, 32, 7, number, (rank, world), block_size, 2, stripes=8)
        return np.array(
            list(read_batches(dataset, order, start, lambda batch, _: np.where(batch["_valid"], batch["row"], -1)))
        )

    whole = epoch(0, 1)
    assert len(whole) == -(-size // 32) and sorted(whole[whole >= 0]) == list(range(size))
    shares = [epoch(rank, 4) for rank in range(4)]
    np.testing.assert_array_equal(np.hstack(shares), whole)
    for rank, share in enumerate(shares):
        assert sorted(share[share >= 0]) == list(range(rank * size // 4, (rank + 1) * size // 4))
    if size > 32:
        np.testing.assert_array_equal(epoch(0, 1, start=1), whole[1:])
        assert (epoch(0, 1, number=1) != whole).mean() > 0.5
