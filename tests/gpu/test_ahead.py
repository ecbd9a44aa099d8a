"""Batches that Python makes before they are asked for change nothing that a trainer can see."""

import support

# The stand-in is slow to start, so one process tries every mode.
SETUP = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import itertools, random, warnings, pytest, torch, torch_on_stand_in

    MODES = ["trainer-gpu", "daemon-gpu", "cpu"]

    def lists(batch):
        return batch and (batch.step, [it.tolist() for it in batch.values()])

    def pair(mode):
        return batchring.Loader(**job, device="cuda", expand_on=mode), batchring.Loader(**job)

    def let_fill(loader):
        support.wait_until(lambda: loader.stats()["ready"] >= 5, pause=0.001)
"""

CHANGE_OF_STREAM = """
    for mode in MODES:
        (loader, twin), first, second = pair(mode), torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(first):
            next(loader)
            # The third take makes two batches, as two were taken on its stream before.
            for _ in range(2):
                let_fill(loader)
                next(loader)
        torch_on_stand_in.recorded.clear()
        with torch.cuda.stream(second):
            copy = next(loader)["input_ids"].clone()
        # This runs the second stream alone, so the copy is wrong unless that waits for the first.
        first.wait_stream(second)
        assert torch_on_stand_in.recorded == [second] * 4 * (mode != "daemon-gpu")
        assert copy.tolist() == list(itertools.islice(twin, 4))[3]["input_ids"].tolist()
        loader.close(), twin.close()
"""

RANDOM_MOVES = """
    warnings.filterwarnings("ignore", "the daemon .* died")
    for seed, mode in enumerate(MODES):
        rng, (loader, twin), kept, most_ahead = random.Random(seed), pair(mode), [], 0
        streams, states = [torch.cuda.default_stream(), torch.cuda.Stream()], []
        for number in range(300):
            if rng.random() < 0.03:
                states.append(twin.state_dict())
                moves = [("rewind",), ("skip_steps", 2), ("load_state_dict", rng.choice(states))]
                move = rng.choice([*moves, ("reset",)])
                for it in loader, twin:
                    getattr(it, move[0])(*move[1:])
            if number == 200:
                support.kill(support.daemon_of(loader))
            if rng.random() < 0.1:
                streams.reverse()
            with torch.cuda.stream(streams[0]), torch.inference_mode(rng.random() < 0.5):
                batch, expected = next(loader, None), lists(next(twin, None))
            assert lists(batch) == expected and loader.state_dict() == twin.state_dict()
            assert not batch or batch.state == twin.state_dict()
            assert loader.stats()["tokens"] == twin.stats()["tokens"]
            if number < 30:
                let_fill(loader)
            most_ahead = max(most_ahead, len(loader._ahead._made))
            if batch and rng.random() < 0.15:
                assert not batch["labels"].is_inference()
                batch["labels"].unsqueeze_(0).zero_()
                kept.append((batch, lists(batch)))
        assert most_ahead == 3 and len(kept) > 16, (mode, most_ahead, len(kept))
        loader.close(), twin.close()
        assert all(lists(batch) == expected for batch, expected in kept)
"""

INTERRUPTS = """
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == batchring._cuda.__file__ else None

        sys.settrace(trace)

    for mode in MODES[:2]:
        (loader, twin), interrupts = pair(mode), 0
        for line in range(0, 60, 2):
            for number in range(4):
                try:
                    interrupt_at(line if number >= 2 else -1)
                    batch = next(loader, None)
                except KeyboardInterrupt:
                    interrupts += 1
                    batch = next(loader, None)
                sys.settrace(None)
                assert lists(batch) == lists(next(twin, None))
        assert interrupts > 10, interrupts
"""

# Steps of 2^21 tokens let a rank's ring fill only 8 of its slots.
ONE_OF_MANY_RANKS = """
    small, job = job, {"data": f"{job['data']}.txt", "tokenizer": "builtin", "seq_len": 1024}
    open(job["data"], "w").write("".join(f"w{it:4}" * 200 + "\\n" for it in range(2000)))
    job |= {"micro_batch_size": 1, "rank": 5, "world_size": 2**11, "repeat": True}
    for mode in MODES[:2]:
        loader, twin = pair(mode)
        assert all(lists(next(loader)) == lists(next(twin)) for _ in range(18))
        loader.close(), twin.close()
    job = small
"""

REPLANS = """
    def mixture(weight, **settings):
        data = [{"path": job["data"], "weight": weight}, {"path": other, "weight": 1}]
        settings |= {"fields": ["input_ids", "source_ids"], "repeat": True, "shuffle_tokens": 900}
        return job | {"data": data} | settings

    def go_on(until_ahead=3):
        while len(loader._ahead._made) != until_ahead:
            let_fill(loader)
            assert lists(next(loader)) == lists(next(twin))
            assert loader.state_dict() == twin.state_dict()

    other = job["data"].replace("data.jsonl", "other.jsonl")
    with batchring.Loader(**mixture(3, seq_len=8)) as earlier:
        earlier.skip_steps(7)
        next(earlier)
        state = earlier.state_dict()
    for mode in MODES:
        loader = batchring.Loader(**mixture(0.5), device="cuda", expand_on=mode)
        twin = batchring.Loader(**mixture(0.5))
        assert lists(next(loader)) == lists(next(twin))
        go_on()
        with pytest.raises(batchring.StateError, match="replan=True"):
            loader.load_state_dict(state)
        for move in [lambda it: it.load_state_dict(state, replan=True), batchring.Loader.reset] * 2:
            go_on(0), go_on()
            move(loader), move(twin)
            assert lists(next(loader)) == lists(next(twin))
        loader.close(), twin.close()
"""

BAD_RECORD = """
    with open(job["data"], "a") as file:
        print("[broken", file=file)
    job |= {"shuffle": False, "shuffle_tokens": 64}
    for mode in MODES:
        seen = []
        for loader in pair(mode):
            seen.append([])
            with pytest.raises(batchring.DataError):
                seen[-1].extend(map(lists, loader))
            seen[-1].append(loader.state_dict())
        assert seen[0] == seen[1] and len(seen[0]) > 20
"""


def test_moves_streams_and_faults_leave_the_stream_as_it_is(numbered, on_stand_in):
    job, _ = numbered(support.random_lengths(0, 120, 30), slots=16, alignment=1)
    numbered(support.random_lengths(1, 60, 30), "other.jsonl", first=9000)
    parts = [CHANGE_OF_STREAM, RANDOM_MOVES, INTERRUPTS, ONE_OF_MANY_RANKS, REPLANS, BAD_RECORD]
    command = support.python_command(SETUP + "".join(parts), job)
    support.run(*command, env=on_stand_in(STAND_IN_VISIBLE=1))
