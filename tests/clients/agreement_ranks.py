"""The ranks of test_agreement.py: three processes that play scenes, and print what each saw."""

import contextlib
import gc
import json
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import batchring
from batchring import _ranks
from batchring._board import Board

WORLD = 3
job, changes, folder = json.loads(sys.argv[1])
rank, seed, scenes = None, 0, []


def scene(function):
    scenes.append(function)
    return function


def loader(**settings):
    """Each scene has a seed of its own, and so terms that no earlier scene has opened."""
    return batchring.Loader(**job | {"seed": seed} | settings)


def outcome(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            next(loader)
        except batchring.SettingsError as error:
            return f"error: {error}"
    return "".join(f"warning: {it.message}" for it in caught) or "ok"


@contextlib.contextmanager
def grace(seconds):
    before, _ranks._GRACE_S = _ranks._GRACE_S, seconds
    try:
        yield
    finally:
        _ranks._GRACE_S = before


def together(*loaders):
    """What the first batches give once every rank has opened its loaders and means to read."""
    dist.barrier()
    # However busy the machine is, nobody's grace ends before the others have begun theirs.
    wait = Board.wait_for_ranks

    def meet_and_wait(*arguments):
        Board.wait_for_ranks = wait
        dist.barrier()
        return wait(*arguments)

    Board.wait_for_ranks = meet_and_wait
    found = []
    for each in loaders:
        with each:
            found.append(outcome(each))
            if each is loaders[0]:
                # A closed loader is withdrawn, and a slow rank must still find it.
                dist.barrier()
    return found


@scene
def equal_ranks_do_not_wait_for_the_grace():
    with grace(3600):
        return outcome(loader(slots=2 + rank, workers=1 + rank % 2))


@scene
def one_rank_differs():
    global seed
    found = {}
    for name, change in changes.items():
        seed += 1
        [found[name]] = together(loader(**change if rank == 2 else {}))
    return found


@scene
def every_rank_differs():
    return together(loader(seed=seed + rank))[0]


@scene
def a_mistake_is_made_good():
    return together(loader(tail="drop" if rank else "pad")) + together(loader())


@scene
def a_late_rank_differs():
    mine = loader(tail="drop" if rank == 1 else "pad")
    found = rank != 1 and outcome(mine)
    dist.barrier()
    found = found or outcome(mine)
    dist.barrier()
    return found


@scene
def a_late_rank_agrees():
    found = rank != 1 and outcome(mine := loader())
    dist.barrier()
    found = found or outcome(mine := loader())
    dist.barrier()
    return found if mine else None


@scene
def only_one_rank_opens():
    return outcome(loader()) if rank == 0 else "ok"


@scene
def extra_loaders_are_open_while_a_rank_is_late():
    extra = loader(seed=seed + 1 + rank)
    alone = loader(seed=seed + 5 + rank, rank=0, world_size=1)
    found = [outcome(alone)]
    dist.barrier()
    found += [outcome(loader())] if rank != 1 else []
    dist.barrier()
    found += [outcome(loader())] if rank == 1 else []
    extra.close()
    return found


@scene
def one_rank_reads_an_extra_loader():
    shared = loader()
    dist.barrier()
    found = [outcome(loader(seed=seed + 1)) if rank == 0 else "ok", outcome(shared)]
    dist.barrier()
    return found


@scene
def loaders_are_opened_and_read_in_different_orders():
    return together(*[loader(seed=seed + (rank + at) % WORLD) for at in range(WORLD)])


@scene
def a_collected_loader_is_withdrawn():
    if rank == 0:
        outcome(loader(seed=seed + 1))
        gc.collect()
    dist.barrier()
    return outcome(loader()) if rank else "ok"


@scene
def smaller_groups_read_their_own_data():
    place = {"rank": rank, "world_size": 2} if rank < 2 else {"rank": 0, "world_size": 1}
    return outcome(loader(seed=seed + rank // 2, **place))


@scene
def twins_differ():
    mine = loader(rank=rank % 2, world_size=2, seed=seed + rank // 2)
    found = rank < 2 and outcome(mine)
    dist.barrier()
    found = found or outcome(mine)
    dist.barrier()
    return found


@scene
def ranks_of_a_smaller_world_have_data_of_their_own():
    data = changes["data"] if rank == 1 else {}
    return together(loader(rank=rank % 2, world_size=2, **data))[0]


@scene
def two_replicas_have_one_rank():
    return together(loader(rank=rank % 2, world_size=WORLD))[0]


@scene
def a_smaller_world_differs_while_a_process_opens_nothing():
    global seed
    found = []
    for compares in (True, False):
        seed += 1
        data = changes["data"] if rank == 1 else {}
        mine = rank < 2 and loader(rank=rank, world_size=2, compare_ranks=compares, **data)
        for turn in range(2):
            found += [outcome(mine)] if rank == turn else []
            dist.barrier()
    return found


@scene
def replicas_are_all_rank_0_of_1():
    def first_call(wrap, cut=lambda ids: ids, before="", is_training=True, **settings):
        global seed
        seed += 1
        mine, twin = (loader(rank=0, world_size=1, **settings) for _ in range(2))
        batches = iter(mine)
        for _ in range(5 if before == "late" else 0):
            next(batches)
        model = wrap(torch.nn.Embedding(2000, 2))
        # The model stops where its collectives would begin, which one that was refused cannot join.
        model.register_forward_pre_hook(lambda *_: 1 / 0, prepend=True)
        with torch.set_grad_enabled(before != "no_grad"):
            ids = torch.tensor(next(batches)["input_ids"])
            next(twin) if before == "twin" else None
        mine.close()
        if before == "eval":
            with pytest.raises(ZeroDivisionError):
                model.eval()(ids)
            pickle.dumps(next(iter(model._forward_pre_hooks.values())))
        with pytest.raises((batchring.SettingsError, ZeroDivisionError)) as ending:
            model.train(is_training)(cut(ids))
        dist.barrier()
        return "ok" if ending.type is ZeroDivisionError else str(ending.value)

    ddp, mesh = torch.nn.parallel.DistributedDataParallel, init_device_mesh("cpu", [WORLD])
    return {
        "ddp": first_call(ddp),
        "fsdp": first_call(lambda model: fully_shard(model, mesh=mesh)),
        "ddp_wrapped_late": first_call(ddp, before="late"),
        "fsdp_wrapped_late": first_call(lambda it: fully_shard(it, mesh=mesh), before="late"),
        "ddp_after_no_grad": first_call(ddp, before="no_grad"),
        "ddp_after_evaluation": first_call(ddp, before="eval"),
        "two_loaders": first_call(ddp, lambda ids: ids[:, rank::WORLD], before="twin"),
        "no_replicas": first_call(lambda model: model),
        "evaluation": first_call(ddp, is_training=False),
        "cut_by_the_trainer": first_call(ddp, lambda ids: ids[:, rank::WORLD]),
        "not_compared": first_call(ddp, compare_ranks=False),
    }


def state_after(steps, **settings):
    with loader(**{"rank": 0, "world_size": 1, "global_batch_size": 6} | settings) as alone:
        for _ in range(3 * steps):
            next(alone)
        return alone.state_dict()


def replan(mine, steps):
    mine.load_state_dict(state_after(steps, seq_len=32), replan=True)


MOVES = {
    "load": lambda mine: mine.load_state_dict(state_after(4)),
    "set_epoch": lambda mine: mine.set_epoch(1),
    "skip_steps": lambda mine: mine.skip_steps(2),
    "replan": lambda mine: replan(mine, 1),
}


def for_each_move(play):
    global seed
    found = {}
    for name, move in MOVES.items():
        seed += 1
        with loader() as mine:
            found[name] = play(mine, move)
            dist.barrier()
    return found


def train(mine, steps):
    """What ends a loop with a collective in each step. A failure ends it on every rank."""
    batches = iter(mine)
    for _ in range(steps):
        found = outcome(batches)
        dist.all_reduce(failures := torch.tensor(int(found != "ok")))
        if failures:
            break
    return found


@scene
def one_rank_moves_before_the_first_batch():
    def play(mine, move):
        if rank == 0:
            move(mine)
        return together(mine)[0]

    return for_each_move(play)


@scene
def one_rank_opens_at_a_state():
    return together(loader(state=state_after(2) if rank == 1 else None))[0]


@scene
def one_rank_resumes_a_second_loader():
    with loader() as first:
        train(first, 1)
    return together(loader(state=state_after(2) if rank == 1 else None))[0]


@scene
def one_rank_replans_at_the_same_step():
    mine = loader()
    replan(mine, 1) if rank == 0 else mine.skip_steps(1)
    return together(mine)[0]


@scene
def ranks_move_apart_in_a_run():
    mine = loader()
    train(mine, 2)
    mine.skip_steps(2 if rank == 0 else 1)
    return together(mine)[0]


@scene
def one_rank_moves_in_a_run():
    def play(mine, move):
        train(mine, 2)
        if rank == 0:
            move(mine)
        return train(mine, 4)

    return for_each_move(play)


@scene
def one_rank_rolls_back():
    mine = loader()
    train(mine, 1)
    state = mine.state_dict()
    train(mine, 2)
    if rank == 0:
        mine.load_state_dict(state)
    return train(mine, 4)


@scene
def one_rank_rewinds():
    mine = loader()
    with grace(3600):
        train(mine, 2)
    if rank == 0:
        mine.rewind()
    return train(mine, 4)


@scene
def one_rank_looks_at_a_batch_and_rewinds_after_a_collective():
    mine, found = loader(), []
    for _ in range(3):
        mine.reset()
        found += [outcome(mine)] if rank == 0 else []
        dist.barrier()
        if rank == 0:
            mine.rewind()
        found.append(train(mine, 5))
    return found


@scene
def all_ranks_move_and_do_not_wait_for_the_grace():
    def play(mine, move):
        found = []
        for each in (move, batchring.Loader.rewind, move, batchring.Loader.reset):
            each(mine)
            found.append(train(mine, 4))
        return found

    with grace(3600):
        return [found for each in for_each_move(play).values() for found in each]


@scene
def a_rank_moves_late():
    mine = loader()
    found = [train(mine, 2)]
    for turn in range(WORLD):
        if rank == turn:
            mine.skip_steps(1)
            found.append(outcome(mine))
        dist.barrier()
    return [*found, train(mine, 5)]


@scene
def one_rank_skips_to_where_the_others_load():
    mine = loader(shuffle_tokens=64)
    mine.skip_steps(3) if rank == 0 else mine.load_state_dict(state_after(3, shuffle_tokens=64))
    return train(mine, 5)


@scene
def one_rank_looks_at_batches_and_goes_back():
    mine = loader()
    found = []
    if rank == 0:
        found.append(outcome(mine))
        mine.rewind()
    found.append(train(mine, 4))
    if rank == 0:
        state = mine.state_dict()
        mine.skip_steps(1)
        found += [outcome(mine), outcome(mine)]
        mine.load_state_dict(state)
    dist.barrier()
    return [*found, train(mine, 5)]


@scene
def one_rank_reads_on_alone():
    mine = loader()
    found = [train(mine, 2)]
    if rank == 0:
        mine.set_epoch(3)
        found += [outcome(mine) for _ in range(6)]
    dist.barrier()
    return found


@scene
def later_batches_leave_the_store_alone():
    mine = loader()
    with grace(3600):
        batches = iter(mine)
        next(batches), next(batches)
    mine._member.check = None
    return outcome(batches)


@scene
def terms_change_on_one_rank():
    mine = loader()
    if rank == 0:
        # As when a loaded state brings another stream version.
        with loader(tail="drop") as other:
            mine._member.renew(other._terms())
    dist.barrier()
    store = _ranks._find_board().store
    return store.add(loader(rank=1, world_size=WORLD)._terms().id, 0)


@scene
def ctrl_c_ends_the_wait():
    if rank:
        return "ok"
    mine, sleep = loader(), time.sleep
    time.sleep = lambda _: (os.kill(os.getpid(), signal.SIGINT), sleep(3600))
    try:
        with grace(3600):
            next(mine)
    except KeyboardInterrupt:
        time.sleep = sleep
        return outcome(mine) if mine.state_dict()["step"] == 0 else "a batch was lost"


@scene
def a_forked_child_leaves_the_store_alone():
    inherited, store = loader(), dist.distributed_c10d._get_default_store()
    dist.barrier()
    keys = store.num_keys()
    dist.barrier()
    if (child := os.fork()) == 0:
        dist.PrefixStore = lambda *_: os._exit(2)
        inherited.close()
        os._exit(outcome(loader(seed=seed + 1 + rank)) != "ok")
    status = os.waitpid(child, 0)[1]
    dist.barrier()
    return "ok" if (status, store.num_keys()) == (0, keys) else f"status {status}"


def play(number):
    global rank, seed
    rank, _ranks._GRACE_S = number, 0.15
    unplaced, found = loader(), {}
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(WORLD)}
    early = loader(seed=1), loader(seed=2, tail="drop" if rank else "pad")
    store = dist.TCPStore("127.0.0.1", port, WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    found["opened_before_the_group"] = [*together(early[0]), *together(early[1]), outcome(unplaced)]
    for number, function in enumerate(scenes, 1):
        seed = 100 * number
        found[function.__name__] = function()
        dist.barrier()

    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    found["a_second_group_with_a_file_store"] = together(loader(seed=3 + rank))[0]
    dist.barrier()
    dist.destroy_process_group()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(found, file)


if __name__ == "__main__":
    # Ranks are forked, so that torch is imported once. The store's server starts after that.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=play, args=[it], daemon=True) for it in range(WORLD)]
        [process.start() for process in ranks]
        server = dist.TCPStore(
            "127.0.0.1", port, None, True, master_listen_fd=os.dup(listener.fileno())
        )
        waiting = {process.sentinel: process for process in ranks}
        while waiting:
            for sentinel in multiprocessing.connection.wait(list(waiting)):
                process = waiting.pop(sentinel)
                process.join()
                assert process.exitcode == 0
