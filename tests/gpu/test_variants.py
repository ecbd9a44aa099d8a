"""The kernels on trial write the CPU twin's bytes, at random shapes."""

import support


def test_the_variants_equal_the_cpu_twin(numbered, on_stand_in, tmp_path):
    code = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import itertools, random, torch, torch_on_stand_in
    from batchring._gpu_check.job import trial

    rng = random.Random(0)
    for width in 1, 3, 17, 128, 385:
        for dtype in "bool", "float16", "float32", "bool":
            settings = job | {"seq_len": width, "micro_batch_size": rng.randint(1, 3), "slots": 2}
            window = rng.choice([None, None, 1, 129, 257])
            settings |= {"mask_dtype": dtype, "sliding_window": window}
            settings |= {"alignment": rng.choice([None, 1]), "max_segments": rng.choice([None, 99])}
            loader, twin = (batchring.Loader(**settings, device=it) for it in ("cuda", "cpu"))
            with trial(runs_variants=True):
                for batch, expected in itertools.islice(zip(loader, twin), 2):
                    found, expected = support.arrays_of(batch), support.arrays_of(expected)
                    assert all(torch.equal(found[it], expected[it]) for it in expected), settings
    """
    fields = ["dense_mask", "labels", "block_mask"]
    job, _ = numbered([2, 700, 2, 5, 130, 260, 31, 383, 3] * 2, fields=fields)
    env = on_stand_in(STAND_IN_VISIBLE=1, STAND_IN_TRACE=tmp_path)
    support.run(*support.python_command(code, job), env=env)
    # Each loader's self-check has two launches. A batch has three only if the variants ran.
    assert (tmp_path / "trainer").read_text().count("cuLaunchKernel") == 20 * (2 + 2 * 3)
