"""The benchmark's kernels write the library's bytes, at random shapes."""

import sys

import pytest
import support


@pytest.mark.network
def test_the_variants_equal_the_kernels_in_use(on_stand_in, tmp_path):
    code = """
    sys.path[:0] = [os.path.join(support.ROOT, it) for it in ("tests/gpu", "benches")]
    import pathlib, random, torch_on_stand_in, variants

    folder, rng = pathlib.Path(job), random.Random(0)
    loaded = variants.Variants((folder / "variants.ptx").read_text())
    job = variants.Job(folder / "data.jsonl", documents=30, longest=400)
    sizes = variants.FULL_SIZE._replace(repeats=1, runs=1)
    for width in 17, 385:
        for dtype in "bool", "float16", "float32", None:
            shape, window = (rng.randint(1, 2), width), rng.choice([None, None, 1, 129, 257])
            field, form = "dense_mask" if dtype else "block_mask", {"mask_dtype": dtype}
            variants.compare(loaded, job, shape, sizes, field, **form, sliding_window=window)
    """
    # NVRTC leaves its thread in the C locale, in which later tests would read files as ASCII.
    compiling = "import runpy, sys; print(runpy.run_path(sys.argv[1])['compile_variants']())"
    ptx = support.run(sys.executable, "-c", compiling, support.ROOT / "benches/variants.py").stdout
    (tmp_path / "variants.ptx").write_text(ptx)
    support.run(*support.python_command(code, tmp_path), env=on_stand_in(ptx, STAND_IN_VISIBLE=1))
