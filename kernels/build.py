"""Compiles the kernels to expand.ptx, or with --check tests that it is current and assembles.

It needs no GPU and no toolkit: pip fetches NVRTC and ptxas into ~/.cache/batchring.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchring"

# A driver refuses PTX from a newer toolkit than its own, so the compiler is an old one.
NVRTC = "nvidia-cuda-nvrtc-cu11==11.8.89"
ASSEMBLERS = {
    "nvidia-cuda-nvcc-cu11==11.8.89": [70, 90],
    "nvidia-cuda-nvcc-cu12==12.9.86": [70, 75, 80, 86, 89, 90, 100, 120],
}


def fetch(requirement: str, pattern: str) -> Path:
    """A file of a package, which is installed apart from every environment."""
    folder = CACHE / requirement.replace("==", "-")
    if not list(folder.rglob(pattern)):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", str(folder), requirement], check=True)
    return next(folder.rglob(pattern))


def compile_to_ptx(source: str) -> str:
    # NVRTC opens its builtins by name, and so finds them only if they are loaded already.
    ctypes.CDLL(str(fetch(NVRTC, "libnvrtc-builtins.so.11*")))
    nvrtc, program = ctypes.CDLL(str(fetch(NVRTC, "libnvrtc.so.11*"))), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"expand.cu", 0, None, None)
    options = (ctypes.c_char_p * 2)(b"--gpu-architecture=compute_70", b"--std=c++17")
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, buffer)
        return buffer.value.decode()

    if failed or text("ProgramLog").strip():
        raise SystemExit(text("ProgramLog"))
    return text("PTX")


def check(ptx: str) -> None:
    if ptx != (FOLDER / "expand.ptx").read_text():
        raise SystemExit("kernels/expand.ptx is out of date: run python3 kernels/build.py")
    for requirement, architectures in ASSEMBLERS.items():
        ptxas = fetch(requirement, "ptxas")
        for architecture in architectures:
            strict = ["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"]
            flags = [f"--gpu-name=sm_{architecture}", "--output-file", os.devnull, *strict]
            subprocess.run([str(ptxas), *flags, str(FOLDER / "expand.ptx")], check=True)
        print(f"{requirement} assembles it for sm_{', sm_'.join(map(str, architectures))}")


def main() -> None:
    ptx = compile_to_ptx((FOLDER / "expand.cu").read_text())
    if sys.argv[1:] == ["--check"]:
        check(ptx)
    elif sys.argv[1:]:
        raise SystemExit(__doc__)
    else:
        (FOLDER / "expand.ptx").write_text(ptx)


if __name__ == "__main__":
    main()
