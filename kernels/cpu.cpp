// Says which builds of the kernels this CPU can run. It is a separate library, built to run on any x86-64.
#include <cpuid.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int has_avx2() {
  unsigned a, b, c, d;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
         c & bit_F16C;
}

EXPORT int has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
