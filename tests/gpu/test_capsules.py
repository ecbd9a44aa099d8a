"""A device batch whose hand-over to torch fails leaves nothing behind."""

import support


def test_an_exception_between_capsules_leaks_no_device_slot(numbered, on_stand_in):
    code = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import gc, itertools, pytest, torch, torch_on_stand_in

    expected = [batch["input_ids"].tolist() for batch in batchring.Loader(**job)]
    with batchring.Loader(**job, device="cuda", expand_on="daemon-gpu") as loader:
        for failing in range(4):
            def from_dlpack(capsule, calls=itertools.count()):
                if next(calls) == failing:
                    raise KeyboardInterrupt
                return torch_on_stand_in.from_dlpack(capsule)

            torch.from_dlpack = from_dlpack
            with pytest.raises(KeyboardInterrupt):
                next(iter(loader))
        assert [batch["input_ids"].tolist() for batch in loader] == expected
        assert "stand-in device" in open("/proc/self/maps").read()
    del loader
    gc.collect()
    assert "stand-in device" not in open("/proc/self/maps").read()
    """
    job, _ = numbered(support.random_lengths(0, 20, 30), slots=3)
    support.run(*support.python_command(code, job), env=on_stand_in(STAND_IN_VISIBLE=1))
