"""Builds csrc/ into `canvasanneal._native`, without torch. Metadata is in pyproject.toml.

After editing a kernel, `python setup.py -q build_ext --inplace` compiles only what changed.
With CANVASANNEAL_THIS_CPU_ONLY=1, on Linux, the builds that this processor cannot run are left unoptimised:
they still have to compile and link, in a fraction of the time.
"""

import platform
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count, environ
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Oldest first: of an inline function that several objects define, the linker keeps the first.
ISAS = {"portable": []}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    ISAS["avx512"] = [*ISAS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    ISAS["avx512_vnni"] = [*ISAS["avx512"], "-mavx512vnni"]
    ISAS["avx512_bf16"] = [*ISAS["avx512_vnni"], "-mavx512bf16"]

OPENMP = ["-fopenmp"] if sys.platform == "linux" else []  # Apple's compiler has none
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden", *OPENMP]
FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 warns about its own AVX-512 headers
MODULE = "csrc/module.cpp"


def flags_for(isa: str) -> list[str]:
    flags = [*FLAGS, *ISAS[isa], f"-DISA={isa}"]
    if environ.get("CANVASANNEAL_THIS_CPU_ONLY") == "1":
        features = Path("/proc/cpuinfo").read_text().replace("_", "").split()
        if not all(flag.removeprefix("-m") in features for flag in ISAS[isa]):
            flags.append("-O0")
    return flags


class BuildForEachIsa(build_ext):
    def build_extension(self, extension: Extension) -> None:
        sources = files("*.cpp") + files("*.h")
        shared_change = max(Path(path).stat().st_mtime for path in extension.depends)

        def compile_object(source: str, isa: str) -> str:
            folder = str(Path(self.build_temp, isa))
            (built,) = self.compiler.object_filenames([source], output_dir=folder)
            change = max(shared_change, Path(source).stat().st_mtime)
            if source == MODULE:  # it holds the checksum by which ops/native/library.py knows a stale build
                stamp = f"-DSOURCES_CRC={zlib.crc32(b''.join(Path(x).read_bytes() for x in sources))}"
                self.compiler.compile([source], output_dir=folder, extra_postargs=[*flags_for(isa), stamp])
            elif self.force or not Path(built).exists() or Path(built).stat().st_mtime < change:
                self.compiler.compile([source], output_dir=folder, extra_postargs=flags_for(isa))
            return built

        jobs = [(MODULE, "portable")]
        jobs += [(source, isa) for isa in ISAS for source in extension.sources if source != MODULE]
        with ThreadPoolExecutor(cpu_count()) as pool:
            objects = list(pool.map(compile_object, *zip(*jobs, strict=True)))
        library = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, library, extra_postargs=OPENMP, target_lang="c++")

    def copy_file(self, source: str, target: str, **options: int) -> None:
        """Replace the library in one step, so that a process starting meanwhile never loads half of it."""
        super().copy_file(source, f"{target}.new", **options)
        Path(f"{target}.new").replace(target)


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


setup(
    packages=[*find_packages(include=["canvasanneal*"]), "canvasanneal.kernels"],
    # The top-level name `kernels` belongs to a Hugging Face package that transformers imports.
    package_dir={"canvasanneal.kernels": "kernels"},
    ext_modules=[
        # Optional: without a compiler the ops run on their PyTorch reference, and warn that they do.
        Extension(
            "canvasanneal._native",
            files("*.cpp"),
            depends=[*files("*.h"), "setup.py"],
            optional=True,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildForEachIsa},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
