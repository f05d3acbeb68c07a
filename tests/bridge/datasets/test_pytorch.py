"""These need PyTorch, which is too large to install for every change."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pictures import picture, saved
from support import TESTS, child_environment, free_port

from tensorspan import bridge

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

ROWS = 203


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return bridge.materialize(pa.table({"id": np.arange(ROWS)}), tmp_path_factory.mktemp("rows"))


def loader(batches, **options):
    from torch.utils.data import DataLoader

    return DataLoader(batches, batch_size=None, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}],
)
def test_any_workers_give_the_batches_of_each_epoch_in_order(dataset, options):
    batches = dataset.to_torch(16, seed=1, start=2)
    loading = loader(batches, **options)
    assert len(loading) == 13
    assert ids(loading) == ids(dataset.batches(16, seed=1, start=2))
    assert ids(loading) == ids(dataset.batches(16, seed=1))
    batches.set_epoch(4)
    assert ids(loading) == ids(dataset.batches(16, seed=1, epoch=4))


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 3), (3, 0)])
def test_a_state_resumes_in_mid_epoch_on_any_number_of_workers(dataset, before, after):
    taken = []
    state = None
    for workers, steps in ((before, 4), (after, 3), (before, None)):
        batches = dataset.to_torch(16, seed=1)
        if state:
            batches.load_state_dict(json.loads(json.dumps(state)))
        batches.set_epoch(2)
        taken += ids(itertools.islice(loader(batches, num_workers=workers), steps))
        if workers:
            with pytest.raises(ValueError, match=r"state_dict\(steps="):
                batches.state_dict()
        state = steps and batches.state_dict(steps if workers else None)
    assert taken == ids(dataset.batches(16, seed=1, epoch=2))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("steps", [4, 12, 13, None])
def test_torchdatas_loader_resumes_by_itself(dataset, workers, steps):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def start():
        batches = dataset.to_torch(16, seed=1)
        return batches, StatefulDataLoader(batches, batch_size=None, num_workers=workers)

    _, first = start()
    taken = ids(itertools.islice(first, steps))
    batches, second = start()
    second.load_state_dict(first.state_dict())
    for epoch in (0, 1) if steps else (1,):
        batches.set_epoch(epoch)
        taken += ids(second)
    assert taken == ids(dataset.batches(16, seed=1)) + ids(dataset.batches(16, seed=1, epoch=1))


def test_a_state_of_another_shuffle_is_refused(dataset):
    state = dataset.to_torch(16, seed=1).state_dict()
    for other, name in ((dataset.to_torch(16), "seed"), (dataset.select([0]).to_torch(16, seed=1), "digest")):
        with pytest.raises(ValueError, match=f"saved with {name}="):
            other.load_state_dict(state)


def test_text_stays_text_and_a_time_becomes_a_count(tmp_path):
    table = pa.table({"text": ["é"], "day": np.array([3], "datetime64[D]")})
    dataset = bridge.materialize(table, tmp_path, {"text": bridge.Tensor(dtype="str"), "day": bridge.Tensor()})
    (batch,) = dataset.to_torch(2)
    assert list(batch["text"]) == ["é"] and batch["day"].tolist() == [3]


def test_workers_read_a_remote_dataset(s3_server, tmp_path):
    bridge.materialize(pa.table({"id": np.arange(ROWS)}), s3_server.uri("for-torch"))
    dataset = bridge.open(s3_server.uri("for-torch"), cache=tmp_path)
    assert ids(loader(dataset.to_torch(50, seed=0), num_workers=2, timeout=60)) == ids(dataset.batches(50, seed=0))


def run_in_two_processes(script, folder):
    """Start the ranks as torchrun would, but with every address on loopback."""
    (folder / "train.py").write_text(script)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "train.py"],
            cwd=folder,
            env=child_environment(RANK=str(rank), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **group),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return printed


def test_ranks_take_equal_steps_and_every_row_once_without_jax(tmp_path):
    bridge.materialize(pa.table({"id": np.arange(ROWS)}), tmp_path / "rows")
    script = """
import json, sys, torch
from tensorspan import bridge
if __name__ == "__main__":
    batches = bridge.open("rows").to_torch(40, seed=0)
    torch.distributed.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    print(json.dumps([batch["id"][batch["_valid"]].tolist() for batch in loader]))
    assert "jax" not in sys.modules
"""
    first, second = map(json.loads, run_in_two_processes(script, tmp_path))
    whole = ids(bridge.open(tmp_path / "rows").batches(40, seed=0))
    assert [one + other for one, other in zip(first, second, strict=True)] == whole and second[-1] == []


def test_the_guide_trains_on_images_in_two_processes_and_resumes(spark, tmp_path, monkeypatch):
    for number in range(200):
        image = picture(40 + number % 7, 50, seed=number)
        kind = ["cat", "dog"][number % 2]
        (folder := tmp_path / "photos" / f"kind={kind}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(
            saved(image.point(lambda x, shift=number % 2: x // 2 + 99 * shift), "JPEG")
        )
    guide = (TESTS.parent / "docs" / "pytorch.md").read_text()
    store, script = re.findall(r"^```py\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(store.replace('"photos"', repr(str(tmp_path / "photos"))), {"spark": spark})
    unbroken, _ = run_in_two_processes(script, tmp_path)
    losses = [float(line.split()[-1]) for line in unbroken.splitlines()]
    assert losses[-1] < losses[0] / 2
    resumed, _ = run_in_two_processes(script, tmp_path)  # from the last checkpoint, which is in mid-epoch
    assert resumed and len(resumed) < len(unbroken) and unbroken.endswith(resumed)
