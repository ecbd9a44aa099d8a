"""Epoch loops as people write them give what plain `for` loops give."""

import itertools
from itertools import islice

import pytest
import support
from support import digest, open_loader
from tqdm import tqdm

pytestmark = pytest.mark.filterwarnings("error")
EPOCHS = 4


# Where a step ends depends on the order of the rows, so these epochs differ in length.
@pytest.fixture(params=[{"rank": 1, "world_size": 2}, {"tail": "drop"}], ids=["ranks", "drop"])
def job(request, numbered):
    lengths = support.random_lengths(0, 80, 16)
    return numbered(lengths, packing="pad", global_batch_tokens=40, **request.param)[0]


@pytest.fixture
def epochs(job):
    with open_loader(job) as loader:
        epochs = [[digest(batch) for batch in loader] for _ in range(EPOCHS)]
    assert len(set(map(len, epochs))) > 1
    return epochs


def counted(job):
    loader = open_loader(job)
    loader.count_steps()
    return loader


def plain(loader):
    yield from loader


def listed(loader):
    return list(loader)


def sliced(loader):
    return islice(loader, len(loader))


def zipped(loader):
    return [batch for _, batch in zip(range(len(loader)), loader, strict=False)]


def broken_off(loader):
    for index, batch in enumerate(loader):
        yield batch
        if index == len(loader) - 1:
            break


def broken_off_at_a_known_length(loader):
    length = len(loader)
    for number, batch in enumerate(loader, 1):
        yield batch
        if number == length:
            break


def stepped(loader):
    batches = iter(loader)
    return [next(batches) for _ in range(len(loader))]


def with_a_bar(loader):
    bar = tqdm(loader, disable=True)
    yield from islice(bar, bar.total)


LOOPS = [plain, listed, sliced, zipped, broken_off, broken_off_at_a_known_length, with_a_bar]


def test_every_loop_gives_whole_epochs(job, epochs):
    ask_first = [listed, sliced, zipped, broken_off_at_a_known_length, with_a_bar, stepped]
    for pair in [(plain, plain), (broken_off, broken_off), *itertools.product(ask_first, repeat=2)]:
        with counted(job) as loader:
            assert [list(map(digest, loop(loader))) for loop in pair * 2] == epochs, pair


def test_an_iterator_may_outlive_its_loop(job, epochs):
    loader = counted(job)
    for epoch in epochs:
        batches = iter(loader)
        assert [digest(next(batches)) for _ in range(len(loader))] == epoch


def test_len_is_the_running_loops_epoch_and_else_the_next_loops(job, epochs):
    with counted(job) as loader:
        for epoch in epochs:
            assert len(loader) == len(epoch)
            assert [len(loader) for _ in loader] == [len(epoch)] * len(epoch)
        loader.set_epoch(1)
        assert len(loader) == len(epochs[1])
        list(loader)
    assert len(loader) == len(epochs[1])


@pytest.mark.parametrize("sets_epoch", [True, False])
@pytest.mark.parametrize("left", [0, 1, 3])
def test_a_resumed_loop_gives_the_rest_and_each_later_epoch_once(job, epochs, sets_epoch, left):
    with counted(job) as loader:
        list(sliced(loader))
        list(islice(loader, len(loader) - left))
        state = loader.state_dict()
    for loop in LOOPS:
        loader, found = counted(job), []
        loader.load_state_dict(state)
        for epoch in range(loader.state_dict()["epoch"], EPOCHS):
            if sets_epoch:
                loader.set_epoch(epoch)
            found.append(list(map(digest, loop(loader))))
        assert found == [epochs[1][len(epochs[1]) - left :], *epochs[2:]], loop


def test_a_resumed_loop_may_count_what_is_left(job, epochs):
    earlier, loader = open_loader(job), counted(job)
    list(islice(earlier, 5))
    loader.load_state_dict(earlier.state_dict())
    assert list(map(digest, islice(loader, len(loader) - 5))) == epochs[0][5:]
    assert list(map(digest, sliced(loader))) == epochs[1]


def test_a_program_that_reads_in_pieces_sees_every_end(job, epochs):
    loader = counted(job)
    for epoch in epochs[:2]:
        found = []
        while (batch := next(iter(loader), None)) is not None:
            found.append(digest(batch))
            assert len(loader) == len(epoch)
        assert found == epoch
    found = [*islice(loader, 3), *islice(loader, len(epochs[2]) - 3)]
    assert list(map(digest, found)) == epochs[2] and list(loader) == []

    loader = counted(job)
    assert len(list(islice(loader, len(epochs[0])))) == len(epochs[0])
    assert list(islice(loader, len(epochs[0]))) == []


@pytest.mark.parametrize("batches", [iter, lambda loader: loader], ids=["iterator", "loader"])
def test_a_loop_that_comes_out_empty_after_a_stale_length_is_warned_of(job, epochs, batches):
    loader = counted(job)
    list(sliced(loader))
    with pytest.warns(RuntimeWarning, match="this loop is empty") as caught:
        assert next(batches(loader), None) is None
    assert [it.filename for it in caught] == [__file__]
    assert list(map(digest, loader)) == epochs[1]


def test_rewind_repeats_the_epoch_that_a_slice_gave(job, epochs):
    loader = counted(job)
    for _ in range(2):
        assert list(map(digest, sliced(loader))) == epochs[0] and len(loader) == len(epochs[1])
        loader.rewind()


def test_next_stops_once_at_each_epochs_end(job, epochs):
    loader = counted(job)
    for epoch in epochs[:2]:
        assert [digest(next(loader)) for _ in range(len(loader))] == epoch
        with pytest.raises(StopIteration):
            next(loader)
    batches = iter(loader)
    assert [digest(next(loader)), *map(digest, batches)] == epochs[2]
    assert list(batches) == [] and digest(next(loader)) == epochs[3][0]
