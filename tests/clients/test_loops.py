"""Epoch loops as people write them give what plain `for` loops give."""

import itertools
from itertools import islice

import pytest
import support
from support import digest, open_loader
from tqdm import tqdm

from batchring import Error, Loader

pytestmark = pytest.mark.filterwarnings("error", "ignore:the trainer waited")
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
        batches = islice(loader, len(loader) - left)
        state = [loader.state_dict() for _ in batches][-1]
    for loop in LOOPS:
        loader, found = counted(job), []
        loader.load_state_dict(state)
        for epoch in range(loader.state_dict()["epoch"], EPOCHS):
            if sets_epoch:
                loader.set_epoch(epoch)
            found.append(list(map(digest, loop(loader))))
        assert found == [epochs[1][len(epochs[1]) - left :], *epochs[2:]], loop


@pytest.mark.parametrize("loop", LOOPS)
def test_a_state_from_after_a_loop_is_at_the_next_epoch_whatever_the_loop(job, epochs, loop):
    with counted(job) as loader, open_loader(job) as straight:
        for _ in range(2):
            list(loop(loader)), list(straight)
            assert loader.state_dict() == straight.state_dict()
    with open_loader(job, state=loader.state_dict()) as resumed:
        assert list(map(digest, resumed)) == epochs[2]


def test_a_state_from_after_a_kept_length_goes_on_as_the_loader_does(numbered, job):
    ramp = {"micro_batch_size": 1, "global_batch_size": [[0, 1], [2, 2]]}
    for settings in job, numbered([16] * 6, "alike.jsonl")[0] | ramp:
        with counted(settings) as loader:
            length = len(loader)
            list(islice(loader, length))
            for number in range(5):
                if number == 3:
                    loader.set_epoch(loader.state_dict()["epoch"] - 1)
                with open_loader(settings, state=loader.state_dict()) as resumed:
                    expected = list(map(digest, islice(resumed, length)))
                assert list(map(digest, islice(loader, length))) == expected


def test_a_resumed_loop_may_count_what_is_left(job, epochs):
    earlier, loader = open_loader(job), counted(job)
    list(islice(earlier, 5))
    loader.load_state_dict(earlier.state_dict())
    assert list(map(digest, islice(loader, len(loader) - 5))) == epochs[0][5:]
    assert list(map(digest, sliced(loader))) == epochs[1]


def test_a_resumed_loop_may_keep_the_length(job, epochs):
    earlier, loader = open_loader(job), counted(job)
    list(islice(earlier, 5))
    loader.load_state_dict(earlier.state_dict())
    for expected in [epochs[0][5:], *epochs[1:]]:
        assert list(map(digest, islice(loader, len(expected)))) == expected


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


def test_pieces_of_one_iterator_end_with_the_epoch_whatever_their_size(job, epochs):
    for make, size in itertools.product([open_loader, counted], [1, len(epochs[0])]):
        with make(job) as loader:
            for epoch in epochs[:2]:
                batches, found = iter(loader), []
                while piece := list(islice(batches, size)):
                    found += map(digest, piece)
                assert found == epoch


def in_a_slice(loader, length):
    return islice(loader, length)


def in_a_zip(loader, length):
    return (batch for _, batch in zip(range(length), loader, strict=False))


def with_a_break(loader, length):
    for number, batch in enumerate(loader, 1):
        yield batch
        if number == length:
            break


def by_an_iterator(loader, length):
    batches = iter(loader)
    return filter(None, [next(batches, None) for _ in range(length)])


KEEP_A_LENGTH = [in_a_slice, in_a_zip, with_a_break, by_an_iterator]


@pytest.mark.parametrize("loop", KEEP_A_LENGTH)
def test_a_kept_length_gives_whole_epochs_if_they_are_alike(numbered, loop):
    job = numbered([16] * 20)[0]
    with open_loader(job) as straight, counted(job) as loader:
        length = len(loader)
        for _ in range(3):
            assert list(map(digest, loop(loader, length))) == list(map(digest, straight))


@pytest.mark.parametrize("loop", KEEP_A_LENGTH)
def test_a_kept_length_of_any_epoch_gives_each_batch_once_and_no_empty_loop(job, epochs, loop):
    for length in set(map(len, epochs)):
        expected = [it[at : at + length] for it in epochs for at in range(0, len(it), length)]
        with counted(job) as loader:
            assert [list(map(digest, loop(loader, length))) for _ in expected] == expected


@pytest.mark.parametrize("asks_again", [False, True])
def test_set_epoch_repeats_an_epoch_that_a_loop_has_ended(job, epochs, asks_again):
    with counted(job) as loader:
        for epoch in [0, 0, 1, 1, 0]:
            loader.set_epoch(epoch)
            length = len(loader) if asks_again else len(epochs[epoch])
            assert list(map(digest, islice(loader, length))) == epochs[epoch]


def test_set_epoch_leaves_a_loop_that_paused_or_still_runs_alone(job, epochs):
    with counted(job) as loader:
        found = list(islice(loader, 3))
        for batch in loader:
            loader.set_epoch(0)
            found.append(batch)
        assert list(map(digest, found)) == epochs[0]
        assert [loader.set_epoch(1) or digest(batch) for batch in loader] == epochs[1]
        for number, _ in enumerate(sliced(loader)):
            if number == 0:
                loader.set_epoch(2)
        assert list(map(digest, loader)) == epochs[3]


@pytest.mark.parametrize(
    ("cure", "epoch"),
    [(Loader.count_steps, 1), (lambda it: it.set_epoch(1), 1), (Loader.rewind, 0)],
    ids=["count_steps", "set_epoch", "rewind"],
)
def test_without_a_count_a_loop_that_fits_is_not_guessed_at(job, epochs, cure, epoch):
    with open_loader(job) as loader:
        assert list(map(digest, islice(loader, len(epochs[0])))) == epochs[0]
        state = loader.state_dict()
        for _ in range(2):
            with pytest.raises(Error, match="took a whole epoch"):
                next(iter(loader))
            assert loader.state_dict() == state
        cure(loader)
        assert list(map(digest, loader)) == epochs[epoch]


def test_len_follows_a_replan_and_the_move_that_leaves_it(numbered):
    job = numbered([8] * 40, packing="concat")[0]
    with open_loader(job, seq_len=8) as earlier, counted(job) as loader:
        list(islice(earlier, 6))
        for leave in (Loader.rewind, Loader.reset):
            loader.load_state_dict(earlier.state_dict(), replan=True)
            assert len(loader) == 6 + 7
            leave(loader)
            assert len(loader) == 10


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


def test_a_generator_may_hold_a_loader_open_until_python_ends(job):
    code = """
    def batches():
        with batchring.Loader(**job) as loader:
            yield from loader

    json.kept = batches()
    next(json.kept)
    """
    assert support.run(*support.python_command(code, job)).stderr == ""
