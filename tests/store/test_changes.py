"""Files of changes, and who may apply them."""

import copy
import os
import pickle

import numpy as np
import pytest
from helpers import W
from numpy.testing import assert_array_equal

import pyembed as pe


def contents(items):
    keys = np.sort(items.keys())
    columns = {name: items.column(name, keys).tolist() for name in items.columns}
    return keys.tolist(), pe.embedding(keys, items).tolist(), columns


@pytest.fixture
def send(tmp_path):
    def save_changes(items, since=0):
        path = tmp_path / f"{len(os.listdir(tmp_path))}.changes"
        assert items.save_changes(path, since) == items.version
        return path

    return save_changes


@pytest.fixture
def source():
    return pe.Collection.from_table(W, list("abcd"), columns={"shelf": np.int8([1, 2, 3, 4])})


def follower_of(send, source, **options):
    follower = pe.Collection(8, **{"columns": source.columns, **options})
    follower.apply_changes(send(source))
    return follower


def test_upserts_steps_evictions_and_removals_all_arrive(send):
    trainer = pe.Collection(8, capacity=4)
    optimizer = pe.Optimizer(pe.TableBatch([trainer]), "sgd", 1.0)
    server = follower_of(send, trainer, format="int8")
    for change in [
        lambda: trainer.upsert([1, 2, 3, 4], W),
        lambda: optimizer.step(np.ones((1, 8)), [2, 3], [0, 2]),
        lambda: trainer.admit([5, 6], std=1),
        lambda: trainer.remove([2]),
    ]:
        since = trainer.version
        change()
        assert server.apply_changes(send(trainer, since)) == server.version == since + 1
        assert contents(server) == contents(pe.quantize(trainer, "int8"))
    assert sorted(server) == [3, 5, 6]


def test_a_file_holds_only_the_changes(rng, send):
    items = pe.Collection.from_table(rng.random((50_000, 16), np.float32), np.arange(50_000))
    items.upsert(np.arange(100) * 400, np.ones((100, 16)))
    items.remove([7, 8])
    assert 100 * 72 < send(items, 1).stat().st_size < 100 * 72 + 2000


def test_an_old_file_does_nothing_and_a_gap_is_refused(send, source):
    files = [send(source)]
    for value in range(3):
        source.upsert("a", np.full(8, value))
        files.append(send(source, source.version - 1))
    follower = pe.Collection(8, columns=source.columns)
    with pytest.raises(ValueError, match="since version 1, but this collection is at version 0"):
        follower.apply_changes(files[1])
    assert [follower.apply_changes(files[at]) for at in (0, 1, 0, 1)] == [1, 2, 2, 2]
    with pytest.raises(ValueError, match="apply the files between"):
        follower.apply_changes(files[3])
    assert follower.apply_changes(send(source, 1)) == 4  # it overlaps what the follower has
    assert [follower.apply_changes(path) for path in files] == [4] * 4
    assert contents(follower) == contents(source)


def test_everything_replaces_all_that_a_follower_has(send, source):
    follower = follower_of(send, source)
    source.remove(["a", "b"])
    follower.apply_changes(send(source))
    assert contents(follower) == contents(source)


def test_saved_copies_remember_where_they_were(tmp_path, send, source):
    pe.save(tmp_path / "both", {"source": source, "follower": follower_of(send, source)})
    source.remove("a")
    path = send(source, 1)
    for follower in pe.load(tmp_path / "both").values():
        assert follower.apply_changes(path) == 2
        assert contents(follower) == contents(source)


def test_a_follower_can_be_followed(send, source):
    relay, late = follower_of(send, source), follower_of(send, source)
    source.upsert("e", W[0])
    late.apply_changes(send(source, 1))
    source.remove("e")
    relay.apply_changes(send(source, 1))
    late.apply_changes(send(relay, 2))
    assert contents(late) == contents(source)


def test_a_source_goes_on_after_a_restart(send, source):
    follower, restarted = follower_of(send, source), pickle.loads(pickle.dumps(source))
    restarted.remove("a")
    follower.apply_changes(send(restarted, 1))
    assert contents(follower) == contents(restarted)


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_restart_from_an_older_checkpoint_is_not_taken_for_a_repeat(send, source, writes):
    restarted = copy.deepcopy(source)
    source.remove("a"), source.remove("b")
    follower, abandoned = follower_of(send, source), send(source)
    for value in range(writes):
        restarted.upsert("c", np.full(8, value))
    with pytest.raises(ValueError, match="changed apart"):
        follower.apply_changes(send(restarted, 1))
    assert follower.apply_changes(send(restarted)) == 1 + writes
    assert follower.apply_changes(abandoned) == 1 + writes
    assert contents(follower) == contents(restarted)
    restarted.remove("d")
    follower.apply_changes(send(restarted, follower.version))
    assert contents(follower) == contents(restarted)


def test_a_restarted_source_can_send_everything_before_it_writes(send, source):
    restarted = copy.deepcopy(source)
    source.remove("a"), source.remove("b")
    follower = follower_of(send, source)
    assert follower.apply_changes(send(restarted)) == 1
    assert contents(follower) == contents(restarted)
    restarted.remove("d")
    follower.apply_changes(send(restarted, 1))
    assert contents(follower) == contents(restarted)


def test_an_old_file_does_nothing_after_many_restarts(send, source):
    first, follower = send(source), follower_of(send, source)
    for value in range(20):
        source = copy.deepcopy(source)
        source.upsert("a", np.full(8, value))
        follower.apply_changes(send(source, source.version - 1))
    assert follower.apply_changes(first) == 21
    assert contents(follower) == contents(source)


def test_a_forked_source_is_another_copy(tmp_path, send, source):
    source.remove("a")
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        source.remove("b")
        os._exit(source.save_changes(tmp_path / "child", 2) - 3)
    source.remove("c")
    follower = follower_of(send, source)
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait), os.close(go)
    with pytest.raises(ValueError, match="changed apart"):
        follower.apply_changes(tmp_path / "child")


def test_a_follower_that_was_written_to_needs_everything(send, source):
    follower = follower_of(send, source)
    follower.remove("a"), source.remove("b")
    with pytest.raises(ValueError, match="since=0"):
        follower.apply_changes(send(source, 1))
    follower.apply_changes(send(source))
    assert contents(follower) == contents(source)


def test_files_that_do_not_fit_change_nothing(tmp_path, send, source):
    follower = follower_of(send, source)
    source.upsert("a", np.full(8, 7e4))
    damaged = send(source, 1)
    damaged.write_bytes(damaged.read_bytes().replace(np.float32(7e4).tobytes(), b"1234", 1))
    pe.save(tmp_path / "table", {"changes": W})
    for items, path, message in [
        (follower, damaged, "damaged"),
        (follower, send(pe.Collection.from_table(W, list("abcd"))), "another collection"),
        (follower, tmp_path / "table", "no file of changes"),
        (pe.Collection(9), send(source), "rows of 8 values, not of 9"),
        (pe.Collection(8, "fp16"), send(source), "cannot be stored"),
        (pe.Collection(8, capacity=3), send(source), "capacity is 3"),
        (pe.Collection(8, columns={"price": "f4"}), send(source), r"lacks the columns \['price'\]"),
        (pe.Collection(8, columns={"shelf": bool}), send(source), "cannot hold"),
    ]:
        before = pickle.dumps(items)
        with pytest.raises(ValueError, match=message):
            items.apply_changes(path)
        assert pickle.dumps(items) == before


def test_how_far_back_changes_reach(send):
    keys = np.arange(70_000)
    items = pe.Collection.from_table(np.zeros((70_000, 1), np.float32), keys)
    follower = copy.copy(items)
    items.remove(keys[2:])
    follower.apply_changes(send(items, 1))
    assert_array_equal(follower.keys(), [0, 1])
    items.remove([0])
    with pytest.raises(ValueError, match="too far back: changes are known since version 2"):
        send(items, 1)
    with pytest.raises(ValueError, match="known since version 3"):
        send(copy.copy(items), 2)
    with pytest.raises(ValueError, match="is at version 3"):
        send(items, 4)


def test_a_source_may_start_again_from_before_its_first_row(send, tmp_path):
    source = pe.Collection(8)
    pe.save(tmp_path / "empty", {"items": source})
    source.upsert([1, 2], W[:2])
    follower = follower_of(send, source)
    again = pe.load(tmp_path / "empty")["items"]
    again.upsert([3], W[2:3])
    follower.apply_changes(send(again))
    assert contents(follower) == contents(again)


def test_an_fp8_follower_refuses_rows_that_it_would_erase(send):
    source, follower = (
        pe.Collection.from_table(np.full((2, 8), 1e-4), [1, 2]),
        pe.Collection(8, "fp8"),
    )
    with pytest.raises(ValueError, match="make the table with exponent_bias="):
        follower.apply_changes(send(source))
