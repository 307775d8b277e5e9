// The only file compiled once. Kernels are plain C functions, which ops/native/library.py calls through ctypes.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernel.h"

thread_local int thread_limit = 1;

EXPORT uint32_t sources_crc() { return SOURCES_CRC; }  // from setup.py

EXPORT void set_threads(int threads) { thread_limit = threads; }

// A hint, for memory not yet touched. Streaming through small pages stalls on address translation.
EXPORT void use_huge_pages(void* memory, int64_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (uintptr_t(memory) + kPage - 1) & -kPage, end = (uintptr_t(memory) + bytes) & -kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// How many of portable, avx2, avx512, avx512_vnni and avx512_bf16 this processor runs.
EXPORT int isa_count() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl"))
    return 2;
  if (!__builtin_cpu_supports("avx512vnni")) return 3;
  return __builtin_cpu_supports("avx512bf16") ? 5 : 4;
#else
  return 1;
#endif
}

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "CPU kernels."};
  return PyModuleDef_Init(&module);
}
