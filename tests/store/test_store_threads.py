"""Readers, writers, signals and forks on tables that change."""

import copy
import pickle
import sys
import threading

import numpy as np
import pytest
from helpers import SMALL_STACK, forks_beside_threads, run_python

import pyembed as pe
from pyembed._kernels.store import Turns, in_turn

STRESS = """
    import os, pickle, signal, threading, time, warnings
    import numpy as np, pyembed as pe

    warnings.simplefilter("ignore", DeprecationWarning)  # of forks beside threads
    keys = np.arange(600) * 11 if {integers} else np.array([f"k{{n}}" for n in range(600)], object)
    trained, groups = keys[:100], keys[100:].reshape(5, 100)
    items = pe.Collection.from_table(np.zeros((100, 4), "f4"), trained, columns={{"n": [0] * 100}})
    live = pe.LiveTable(np.zeros((100, 4), "f4"))
    lookup = pe.TableBatch({{"item": items, "row": live}})
    optimizer = pe.Optimizer(lookup, "sgd", 1.0)
    request = {{"item": trained[:, None], "row": np.arange(100)[:, None]}}
    failures, stop = [], threading.Event()

    def write(count):
        group = groups[count % 5]
        if count % 3 == 0:
            optimizer.step(-np.ones((100, 8), "f4"), request)
        elif count % 7 < 3:
            assert items.remove(group) in (0, 100)
        else:
            items.upsert(group, np.full((100, 4), -count), {{"n": count}})

    def read(count):
        assert len(np.unique(lookup(request))) == 1
        scores, found = pe.top_k([1, 0, 0, 0], items, 600, bias="n", where={{"n": slice(1, None)}})
        assert np.isfinite(scores).sum() % 100 == 0 and not scores[np.isfinite(scores)].any()
        if count % 20 == 0:
            twin = pickle.loads(pickle.dumps(optimizer))
            assert (twin.lookup(request) == twin.steps).all()

    def repeat(work):
        count = 0
        try:
            while not stop.is_set():
                work(count := count + 1)
        except BaseException as error:
            failures.append(error)

    def interrupt(*_):
        global is_armed
        if is_armed:
            is_armed = False
            items.upsert(groups[0], np.full((100, 4), -1), {{"n": 1}})
            raise KeyboardInterrupt

    for count in range(21):  # a child would wait for ever for an import that a thread had begun
        write(count), read(count)
    is_armed = False
    signal.signal(signal.SIGALRM, interrupt)
    threads = [threading.Thread(None, repeat, None, [w], daemon=True) for w in (write, read, read)]
    for thread in threads:
        thread.start()
    for count in range(1, 301):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (count % 40 + 1), 1e-3)
            while is_armed:
                write(count)
        except KeyboardInterrupt:
            pass
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        if {forks} and count % 30 == 0:
            if not (child := os.fork()):
                assert (lookup(request) == optimizer.steps).all()
                for each in range(1, 21):
                    write(each), read(each)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()
    assert not failures, failures
    assert (lookup(request) == optimizer.steps).all() and optimizer.steps
"""


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=forks_beside_threads)])
@pytest.mark.parametrize("integers", [True, False])
def test_readers_writers_signals_and_forks(integers, forks):
    run_python(STRESS.format(integers=integers, forks=forks), timeout=300)


def test_a_reader_that_stays_delays_no_writer(rng):
    items = pe.Collection.from_table(np.zeros((500, 4), "f4"), np.arange(500))
    reader = items._frozen()
    for value in range(1, 100):
        items.remove(np.arange(value - 1, value + 99))
        items.upsert(np.arange(value, value + 500), np.full((500, 4), value))
    assert (pe.embedding(items.keys(), items) == 99).all()
    assert list(reader) == list(range(500)) and not pe.score(np.ones(4), reader).any()


def test_each_reader_keeps_its_value_of_a_row_that_changes_all_the_time(rng):
    items = pe.LiveTable(np.zeros((20_000, 1), "f4"))
    readers = {}
    for value in range(1, 3000):
        items.update([5, 5], [[-1], [value]])
        if rng.random() < 0.02:
            readers[value] = items._live_rows()
        if readers and rng.random() < 0.01:
            del readers[rng.choice([*readers])]
    assert len(readers) > 5
    assert pe.embedding([5], items) == 2999
    for value, snapshot in readers.items():
        assert items._stored_rows(snapshot).table().dequantize()[5] == value


def beside(write, read):
    stop, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        count = 0
        while not stop.is_set():
            write(count := count + 1)

    thread = threading.Thread(target=repeat)
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        read()
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_slices_of_one_table_are_of_one_moment():
    live = pe.LiveTable(np.zeros((2000, 1), "f4"))
    lookup = pe.TableBatch([live[:1000], live[::-1][:1000]])

    def read():
        for _ in range(3000):
            [(first, last)] = lookup(np.array([0, 0]), np.array([0, 1, 2]))
            assert first == last

    beside(lambda count: live.update([0, 1999], np.full((2, 1), count)), read)


def test_a_save_beside_evictions_gives_each_key_its_own_state(tmp_path):
    items = pe.Collection(1, capacity=64)
    optimizer = pe.Optimizer(pe.TableBatch([items]), "adagrad", 0.1)

    def train(count):
        keys = np.arange(16) + 16 * count
        items.upsert(keys, np.zeros((16, 1)))
        optimizer.step(keys[:, None] % 1000 + 1.0, keys, np.arange(17))

    def save():
        for _ in range(40):
            pe.save(tmp_path / "saved", {"optimizer": optimizer})
            twin = pe.load(tmp_path / "saved")["optimizer"]
            keys = (saved := twin.lookup.tables[0]).keys()
            is_trained = pe.embedding(keys, saved)[:, 0] != 0
            assert (twin.state[0]["sum"][:, 0] == is_trained * (keys % 1000 + 1) ** 2).all()

    train(0)
    beside(train, save)


def test_turns_come_in_the_order_in_which_they_were_asked_for():
    turns, order, threads = Turns(), [], []

    def queue_up():
        for number in range(5):
            arguments = [turns], lambda number=number: order.append(number)
            threads.append(threading.Thread(target=in_turn, args=arguments))
            threads[-1].start()
            # Python's own frames end at `run` once the thread is in the compiled function.
            while sys._current_frames()[threads[-1].ident].f_code.co_name != "run":
                threads[-1].join(0.01)
            threads[-1].join(0.05)

    in_turn([turns], queue_up)
    for thread in threads:
        thread.join()
    assert order == list(range(5))


def test_a_step_inside_a_step_is_an_error():
    optimizer = pe.Optimizer(pe.TableBatch([np.zeros((1, 1), "f4")]), "sgd", 1.0)

    class Interrupting:
        def __array__(self, *arguments, **options):
            assert copy.deepcopy(optimizer).steps == 0
            optimizer.step([[1.0]], [0], [0, 1])

    with pytest.raises(RuntimeError, match="signal handler"):
        optimizer.step(Interrupting(), [0], [0, 1])
    optimizer.step([[1.0]], [0], [0, 1])
    assert optimizer.steps == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_beside_steps_is_of_one_moment(duplicate):
    matrix, ids = np.zeros((20_000, 8), "f4"), np.arange(20_000)
    optimizer = pe.Optimizer(pe.TableBatch([matrix]), "adagrad", 0.0)
    moving = pe.Optimizer(pe.TableBatch([matrix.copy()]), "sgd", 1.0)

    def step(count):
        for each in optimizer, moving:
            each.step(-np.ones((1, 8)), ids, [0, len(ids)])

    def read():
        for _ in range(15):
            twin = duplicate(optimizer)
            assert (twin.state[0]["sum"] == twin.steps).all()
            twin = duplicate((moving.lookup.tables[0], moving))[1]
            assert (twin.lookup.tables[0] == twin.steps).all()

    beside(step, read)


def test_string_keys_on_a_small_stack():
    run_python(f"""
        import threading, numpy as np, pyembed as pe
        items, keys = pe.Collection(4, capacity=900), [str(n) for n in range(2000)]
        def work():
            items.upsert(keys[:900], np.ones((900, 4)))
            items.admit(keys[500:1300], min_count=2), items.admit(keys[500:1300], min_count=2)
            done.append(pe.TableBatch([items])({{0: [keys]}}))
        done = []
        work()
        threading.stack_size({SMALL_STACK})
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        assert len(done) == 2
    """)
