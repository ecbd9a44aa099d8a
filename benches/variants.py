"""The kernels of variants.cu beside those in the library. It needs a card.

scripts/bench variants
"""

import ctypes
import runpy
import struct
import tempfile
from pathlib import Path
from typing import Any

import torch

from batchring._gpu_check import kernels
from batchring._gpu_check.delivery import spoil, tensors_of
from batchring._gpu_check.job import FULL_SIZE, Job, Shape, Sizes

ROOT = Path(__file__).resolve().parent.parent
THREADS, WARP_THREADS, MAX_BLOCKS = 256, 32, 8192
# A mask is cut into about this many tiles, which fill a large card twice.
TILES = 1 << 14
# An element's bits where a key is seen and where it is hidden, repeated to fill a word.
MASK_WORDS = {
    torch.bool: (0x0101_0101, 0),
    torch.float16: (0, 0xFBFF_FBFF),
    torch.bfloat16: (0, 0xFF7F_FF7F),
    torch.float32: (0, 0xFF7F_FFFF),
}


def compile_variants() -> str:
    source = (ROOT / "kernels/expand.cu").read_text() + (ROOT / "benches/variants.cu").read_text()
    return str(runpy.run_path(str(ROOT / "kernels/build.py"))["compile_to_ptx"](source))


class Variants:
    """The kernels in torch's context, which must be current."""

    def __init__(self, ptx: str) -> None:
        self.driver, self.module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(self.module), ptx.encode())

    def call(self, function: str, *arguments: object) -> None:
        if status := self.driver[function](*arguments):
            raise RuntimeError(f"{function} failed with {status}")

    def launch(self, name: str, warps: int, layers: int, *arguments: bytes) -> None:
        kernel, blocks = ctypes.c_void_p(), min(-(-warps * WARP_THREADS // THREADS), MAX_BLOCKS)
        self.call("cuModuleGetFunction", ctypes.byref(kernel), self.module, name.encode())
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        self.call(
            "cuLaunchKernel", kernel, blocks, layers, 1, THREADS, 1, 1, 0, None, pointers, None
        )

    def write(self, outputs: list[Any], bounds: Any, shape: Shape, window: int | None) -> None:
        """Fills a dense mask, or the eight block tables."""
        rows = struct.pack(
            "P4I", bounds.data_ptr(), *shape, bounds.shape[0] - 1, window or 2**32 - 1
        )
        first, starts = outputs[0], [struct.pack("P", it.data_ptr()) for it in outputs]
        if len(outputs) > 1:
            forward, backward = b"".join(starts[:4]), b"".join(starts[4:])
            return self.launch("block_tables_by_lines", first.numel(), 2, rows, forward, backward)
        tile_bytes = min(max(1 << (first.nbytes // TILES - 1).bit_length(), 2 << 10), 32 << 10)
        numbers = first.dtype.itemsize, *MASK_WORDS[first.dtype], tile_bytes
        words = (struct.pack("I", it) for it in numbers)
        self.launch("dense_mask_by_tiles", -(-first.nbytes // tile_bytes), 1, rows, *starts, *words)


def compare(
    variants: Variants, job: Job, shape: Shape, sizes: Sizes, field: str, **form: Any
) -> tuple[float, float]:
    """The µs of the library's kernel and of its variant, which must write the same bytes."""
    window = form.get("sliding_window")
    with kernels.open_for_timing(job, shape, fields=["cu_seqlens", field], **form) as loader:
        bounds, *expected = tensors_of(next(loader))
    outputs = [it.clone() for it in expected]
    spoil([outputs])
    variants.write(outputs, bounds, shape, window)
    if not all(map(torch.equal, outputs, expected)):
        raise AssertionError(f"the variant writes another {field} at {shape}, with {form}")
    with kernels.open_for_timing(job, shape, fields=[field], **form) as loader:
        _, in_library = kernels.expansion(loader, sizes)

    def repeat(count: int) -> None:
        for _ in range(count):
            variants.write(outputs, bounds, shape, window)

    return in_library, kernels.once_and_again(repeat, sizes)[1]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no usable GPU")
    # torch makes its context at the first tensor.
    torch.zeros(1, device="cuda")
    variants = Variants(compile_variants())
    print(f"{torch.cuda.get_device_name()}; µs in the library, and of the variant")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder, "data.jsonl"), documents=200, longest=FULL_SIZE.attention[1])
        for field, dtype, shape in FULL_SIZE.kernels:
            if field != "default":
                ours, variant = compare(variants, job, shape, FULL_SIZE, field, mask_dtype=dtype)
                print(f"{field} ({dtype}), {shape[0]} x {shape[1]}: {ours:.1f}, {variant:.1f}")


if __name__ == "__main__":
    main()
