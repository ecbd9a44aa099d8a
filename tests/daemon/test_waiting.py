"""Nobody spins, nobody hangs, and a wait can always be ended."""

import contextlib
import itertools
import signal
import threading
import time

import psutil
import pytest
import support
from support import digest, open_loader, wait_until

import batchring


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 200, 20), slots=2, repeat=True)[0]


@pytest.fixture
def stop():
    """stop(daemon): freezes it. It is killed when the test ends."""
    stopped = []

    def freeze(daemon):
        stopped.append(daemon)
        support.suspend(daemon)

    yield freeze
    for daemon in stopped:
        if daemon.is_running():
            daemon.kill()


def once_this_thread_waits(action):
    waiter = threading.get_native_id()

    def watch():
        wait_until(lambda: support.is_polling(waiter))
        action()

    threading.Thread(target=watch).start()


def despite_time_outs(call):
    """A short `timeout_s` may also pass on a busy machine."""
    while True:
        with contextlib.suppress(batchring.Timeout):
            return call()


def test_a_full_ring_puts_the_daemon_to_sleep_with_most_data_unread(tmp_path):
    file = tmp_path / "data.jsonl"
    support.write_prose(file, 0, documents=10_000, longest=4000)
    job = {"tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 2, "shuffle_tokens": 10**5}
    with open_loader(job, data=file, workers=1, slots=2) as loader:
        next(iter(loader))
        daemon = support.daemon_of(loader)
        # The watch is longer than any interval at which a thread of the daemon could wake.
        wait_until(lambda: support.is_asleep(daemon, watch_s=0.7))
        assert daemon.io_counters().read_chars < file.stat().st_size / 4


def test_a_reader_that_stalls_holds_up_no_other(job):
    with open_loader(job) as stalled, open_loader(job) as busy:
        assert stalled.stats()["daemon_pid"] == busy.stats()["daemon_pid"]
        ahead = [digest(batch) for batch in itertools.islice(busy, 1000)]
        assert [digest(batch) for batch in itertools.islice(stalled, 1000)] == ahead


def test_a_waiting_reader_sleeps_and_ctrl_c_wakes_it(job, spawn, stop):
    code = """
    loader = support.open_loader(job)
    print(loader.stats()["daemon_pid"])
    input()
    found = []
    try:
        print("reading")
        for batch in loader:
            found.append(support.digest(batch))
    except KeyboardInterrupt:
        print("interrupted")
    input()
    found += [support.digest(batch) for _, batch in zip(range(5), loader)]
    assert found == [support.digest(batch) for _, batch in zip(found, support.open_loader(job))]
    """
    reader = spawn(*support.python_command(code, job))
    daemon = psutil.Process(int(reader.stdout.readline()))
    stop(daemon)
    print(file=reader.stdin, flush=True)
    assert reader.stdout.readline() == "reading\n"

    def is_idle():
        before = psutil.Process(reader.pid).cpu_times()
        time.sleep(0.7)
        return psutil.Process(reader.pid).cpu_times() == before and support.is_polling(reader.pid)

    wait_until(is_idle)
    reader.send_signal(signal.SIGINT)
    assert reader.stdout.readline() == "interrupted\n"
    daemon.resume()
    assert reader.communicate("\n") == ("", "") and reader.returncode == 0


def test_ctrl_c_ends_the_wait_for_a_daemon_that_has_not_answered(job, spawn, stop):
    code = """
    batchring.Loader(**job)
    """
    with open_loader(job) as loader:
        stop(support.daemon_of(loader))
        reader = spawn(*support.python_command(code, job))
        wait_until(lambda: psutil.Process(reader.pid).net_connections("unix"))
        reader.send_signal(signal.SIGINT)
        assert reader.communicate()[1].endswith("KeyboardInterrupt\n")


def test_an_interrupt_at_any_moment_loses_no_batch(job):
    code = """
    import random, signal

    def interrupt(_, frame):
        # Elsewhere it would be this test's own loop that loses the batch.
        if frame.f_code.co_filename.startswith(os.path.dirname(batchring.__file__)):
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    loader, steps, interrupts = batchring.Loader(**job | {"slots": 64}), [], 0
    batches, kept, rng = iter(loader), [], random.Random(0)
    while interrupts < 200:
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            for _ in range(100):
                kept.append(next(batches))
        except KeyboardInterrupt:
            interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        steps += [batch.step for batch in kept]
        kept.clear()
    assert steps == list(range(len(steps))) and loader.state_dict()["step"] == len(steps)
    """
    support.run(*support.python_command(code, job))


def test_other_threads_run_while_a_reader_waits(job, stop):
    with open_loader(job) as loader:
        daemon = support.daemon_of(loader)
        stop(daemon)
        # Only this Python thread can end the wait, and it needs the GIL for that.
        once_this_thread_waits(daemon.resume)
        assert len([batch.step for batch in itertools.islice(loader, 10)]) == 10


def test_a_stopped_daemon_runs_into_the_time_out_and_nothing_is_lost(job, stop):
    straight = open_loader(job)
    with straight, despite_time_outs(lambda: open_loader(job, timeout_s=1)) as loader:
        expected = [digest(batch) for batch in itertools.islice(straight, 10)]
        daemon, found = support.daemon_of(loader), []
        stop(daemon)
        with pytest.raises(batchring.Timeout, match="timeout_s"):
            found.extend(digest(batch) for batch in loader)
        daemon.resume()
        found += [digest(despite_time_outs(loader.__next__)) for _ in range(10 - len(found))]
    assert found == expected


def test_a_waiting_reader_hears_of_the_daemons_death(job, stop):
    with open_loader(job) as loader:
        daemon = support.daemon_of(loader)
        stop(daemon)
        once_this_thread_waits(daemon.kill)
        with pytest.warns(RuntimeWarning, match=f"pid {daemon.pid}"):
            assert [batch.step for batch in itertools.islice(loader, 9)] == list(range(9))


def test_threads_that_share_a_loader_get_each_batch_once(job):
    found = []
    with open_loader(job) as loader:

        def read():
            found.extend((it.step, digest(it)) for it in itertools.islice(loader, 200))

        threads = [threading.Thread(target=read) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(found) == list(enumerate(map(digest, itertools.islice(open_loader(job), 800))))
