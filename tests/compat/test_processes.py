"""`batchring.compat` as a guest in the trainer's process: imports, fork, spawn and Ctrl-C."""

import json
import os
import signal
import threading

import pytest
import support
import tokenizers
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from batchring.compat import HetuJsonDataset, StreamingDataset, TokenIDDataset, TokenIDSubset


def test_importing_batchring_loads_neither_torch_nor_the_second_library():
    code = "print('torch' in sys.modules, 'batchring_compat' in open('/proc/self/maps').read())"
    assert support.run(*support.python_command(code)).stdout == "False False\n"


@pytest.fixture
def files(tmp_path):
    support.write_jsonl(tmp_path / "d.jsonl", ["ab" * n for n in range(1, 6)])
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "<|endoftext|>": 2}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / "ids.txt").write_text(f"{' '.join(map(str, range(99)))}\n" * 7)
    return tmp_path


def plain(items):
    return [json.dumps(item, default=lambda array: array.tolist()) for item in items]


class InTurn(IterableDataset):
    """Lets the indexed datasets share one set of workers with the others: spawning is slow."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.dataset.__getitem__, range(first, len(self.dataset), step))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_items_of_the_parent(files, start):
    vocabulary = files / "vocab.json", files / "merges.txt"
    hetu = HetuJsonDataset(files / "d.jsonl", "text", 9, *vocabulary)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*map(str, vocabulary)))
    indexed = InTurn(hetu + StreamingDataset(files / "d.jsonl", tokenizer, 4))

    def chain():
        dataset = TokenIDDataset(files / "ids.txt", 3, 99, 0, seed=1, shuffle=True)
        return ChainDataset([TokenIDSubset(dataset, 4), indexed, dataset])

    shared, alone = chain(), chain()
    loader = DataLoader(shared, None, num_workers=2, multiprocessing_context=start)
    assert plain(loader) == plain(alone)
    # The workers' pass has counted in this process too.
    assert plain(shared) == plain(alone)


def read_as_rank(rank, dataset, folder):
    torch.distributed.init_process_group(
        "fake", rank=rank, world_size=2, store=torch.distributed.HashStore()
    )
    passes = [plain(DataLoader(dataset, None, num_workers=1)) for _ in range(2)]
    (folder / f"{rank}.out").write_text(json.dumps(passes))


def test_ranks_that_inherit_one_dataset_split_it_and_count_their_own_epochs(files):
    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    shared, alone = (
        TokenIDDataset(files / "ids.txt", 3, 99, 0, shuffle=True, tail="uneven") for _ in range(2)
    )
    torch.multiprocessing.start_processes(read_as_rank, (shared, files), 2, start_method="fork")
    passes = [plain(alone) for _ in range(2)]
    for rank in range(2):
        assert json.loads((files / f"{rank}.out").read_text()) == [it[rank::2] for it in passes]


def test_children_tokenize_whenever_they_are_forked_and_no_thread_is_left(tmp_path, numbers):
    # Both engines would hand a text as long as this, or their tables, to pools of threads.
    support.write_jsonl(tmp_path / "d.jsonl", ["12 345 6789\n" * 7_000] * 2)
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_regex = tokenizers.Tokenizer(
        tokenizers.models.BPE({it: id for id, it in enumerate(pieces)}, [])
    )
    by_regex.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,2}|\s(?=\d)"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    by_regex.save(str(tmp_path / "regex.json"))
    tokenizers.Tokenizer(tokenizers.models.BPE({"1": 0, "2": 1, "12": 2}, [("1", "2")])).save(
        str(tmp_path / "plain.json")
    )
    code = """
    import signal, threading, psutil
    from batchring.compat import StreamingDataset

    def read():
        datasets = [StreamingDataset(job[0], tokenizer, 100_000) for tokenizer in job[1:]]
        return datasets, [int(item["input_ids"].numpy().sum()) for it in datasets for item in it]

    threads = psutil.Process().num_threads()
    datasets, expected = read()
    support.wait_until(lambda: psutil.Process().num_threads() == threads)

    def keep_reading():
        while not done.is_set():
            [dataset[index] for dataset in datasets for index in (0, 1)]

    done = threading.Event()
    threading.Thread(target=keep_reading).start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(support.DEADLINE_S)
                inherited = [int(item["input_ids"].numpy().sum()) for it in datasets for item in it]
                os._exit(0 if inherited == read()[1] == expected else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
    """
    job = [tmp_path / "d.jsonl", tmp_path / "regex.json", tmp_path / "plain.json", numbers]
    support.run(*support.python_command(code, job))


@pytest.mark.parametrize("kind", ["ids", "chunks"])
def test_ctrl_c_ends_a_long_scan(tmp_path, kind):
    # Links make a corpus of 200 GB, which no scan could finish within the test.
    line = "1 2 3 4 5 6 7\n" if kind == "ids" else '{"text": "ab"}\n'
    (tmp_path / "0").write_text(line * 3_000_000)
    for link in range(1, 5000):
        os.link(tmp_path / "0", tmp_path / str(link))

    def is_scanning():
        return any(thread.name == "batchring.compat" for thread in threading.enumerate())

    def interrupt():
        support.wait_until(is_scanning)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        if kind == "ids":
            TokenIDDataset(tmp_path / "*", 3, 9, 0)
        else:
            StreamingDataset(tmp_path / "*", "builtin")
    support.wait_until(lambda: not is_scanning())
