// Says which builds of the kernels this CPU and its operating system can run. It is a separate library, built to run
// on any CPU of its architecture, and the only file that calls the operating system.
#include "export.h"

#ifdef __x86_64__

#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

enum Register { EAX, EBX, ECX, EDX };

// Whether CPUID sets all of `bits` in one register of a leaf.
bool reports(unsigned leaf, unsigned subleaf, Register which, unsigned bits) {
  unsigned found[4] = {};
  __get_cpuid_count(leaf, subleaf, found, found + 1, found + 2, found + 3);
  return (found[which] & bits) == bits;
}

// Whether the operating system saves all these kinds of registers when it switches threads.
bool saves(unsigned kinds) {
  constexpr unsigned OSXSAVE = 1 << 27;
  if (!reports(1, 0, ECX, OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & kinds) == kinds;
}

// Linux lets a process use the tile registers only once it has asked for them.
bool may_use_tiles() {
#ifdef __linux__
  constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, TILE_DATA = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA) == 0;
#else
  return true;
#endif
}

}  // namespace

EXPORT int has_avx2() {
  constexpr unsigned FMA = 1 << 12, AVX = 1 << 28, F16C = 1 << 29, AVX2 = 1 << 5, YMM_STATE = 0x6;
  return reports(1, 0, ECX, FMA | AVX | F16C) && reports(7, 0, EBX, AVX2) && saves(YMM_STATE);
}

EXPORT int has_avxvnni() {
  constexpr unsigned AVX_VNNI = 1 << 4;
  return has_avx2() && reports(7, 1, EAX, AVX_VNNI);
}

EXPORT int has_avx512bw() {
  constexpr unsigned F = 1 << 16, DQ = 1 << 17, BW = 1 << 30, VL = 1u << 31, ZMM_STATE = 0xe0;
  return has_avx2() && reports(7, 0, EBX, F | DQ | BW | VL) && saves(ZMM_STATE);
}

EXPORT int has_avx512() {
  constexpr unsigned VNNI = 1 << 11;
  return has_avx512bw() && reports(7, 0, ECX, VNNI);
}

EXPORT int has_amx() {
  constexpr unsigned TILE = 1 << 24, INT8 = 1 << 25, TILE_STATE = 0x60000;
  return has_avx512() && reports(7, 0, EDX, TILE | INT8) && saves(TILE_STATE) && may_use_tiles();
}

#elif defined(__APPLE__)

#include <sys/sysctl.h>

static int has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}

EXPORT int has_dotprod() { return 1; }  // every Mac with an Arm CPU has it
EXPORT int has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(_WIN32)

#include <windows.h>

constexpr DWORD DOT_PRODUCT = 43, I8MM = 66;  // PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE

EXPORT int has_dotprod() { return IsProcessorFeaturePresent(DOT_PRODUCT) != 0; }
EXPORT int has_i8mm() { return has_dotprod() && IsProcessorFeaturePresent(I8MM); }

#else

#include <sys/auxv.h>

constexpr unsigned long DOT_PRODUCT = 1 << 20, I8MM = 1 << 13;  // HWCAP_ASIMDDP and HWCAP2_I8MM

EXPORT int has_dotprod() { return (getauxval(AT_HWCAP) & DOT_PRODUCT) != 0; }
EXPORT int has_i8mm() { return has_dotprod() && getauxval(AT_HWCAP2) & I8MM; }

#endif
