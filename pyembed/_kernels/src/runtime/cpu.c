#include "runtime/cpu.h"

#include <string.h>

/* The build defines PE_EACH_ISA, best first. */
#define DECLARE(isa) extern const pe_kernels pe_##isa##_kernels;
#define LIST(isa) &pe_##isa##_kernels,

PE_EACH_ISA(DECLARE)

const pe_kernels *pe_variant(int rank) {
    static const pe_kernels *const variants[] = {PE_EACH_ISA(LIST)};
    return (size_t)rank < sizeof variants / sizeof *variants ? variants[rank] : NULL;
}

static bool is(const pe_kernels *variant, const char *isa) { return !strcmp(variant->isa, isa); }

#ifdef __x86_64__
#include <cpuid.h>

static bool has(unsigned features, unsigned wanted) { return (features & wanted) == wanted; }

enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

#ifdef __APPLE__
#include <stdio.h>
#include <sys/sysctl.h>

/* macOS turns AVX-512 on for a thread when it first uses it, so only the OS can tell beforehand.
   Before Darwin 21.3, a signal could destroy the mask registers. */
static bool os_saves_zmm(unsigned saved_by_os) {
    (void)saved_by_os;
    char release[64] = "";
    int supported = 0, major = 0, minor = 0;
    sysctlbyname("hw.optional.avx512f", &supported, &(size_t){sizeof supported}, NULL, 0);
    sysctlbyname("kern.osrelease", release, &(size_t){sizeof release - 1}, NULL, 0);
    sscanf(release, "%d.%d", &major, &minor);
    return supported && (major > 21 || (major == 21 && minor >= 3));
}
#else
static bool os_saves_zmm(unsigned saved_by_os) { return has(saved_by_os, SAVES_ZMM); }
#endif

/* Asks the processor itself: an emulator passes on its host's /proc/cpuinfo unchanged. */
bool pe_can_run(const pe_kernels *variant) {
    if (is(variant, "scalar")) return true;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d)) return false;
    if (!has(c, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return false;
    if (is(variant, "sse4")) return true;

    if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
    unsigned saved_by_os;
    __asm__ volatile("xgetbv" : "=a"(saved_by_os), "=d"(d) : "c"(0));
    if (!has(saved_by_os, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    if (!has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return false;
    if (is(variant, "avx2")) return true;

    return os_saves_zmm(saved_by_os) &&
           has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

pe_microarchitecture pe_this_microarchitecture(void) {
    enum { ZEN_3_AND_4 = 0x19, ZEN_5 = 0x1a };
    unsigned vendor, a, b, c, d;
    if (!__get_cpuid(0, &a, &vendor, &c, &d)) return PE_GENERIC;
    /* Model numbers follow no order, but GFNI came with Zen 4 and with Ice Lake. */
    const bool has_gfni = __get_cpuid_count(7, 0, &a, &b, &c, &d) && has(c, bit_GFNI);
    if (vendor == signature_AMD_ebx && __get_cpuid(1, &a, &b, &c, &d)) {
        const unsigned family = (a >> 8 & 0xf) + (a >> 20 & 0xff);
        if (family >= ZEN_5) return PE_ZEN_5;
        return family == ZEN_3_AND_4 && !has_gfni ? PE_ZEN_3 : PE_ZEN_4;
    }
    return vendor == signature_INTEL_ebx && !has_gfni ? PE_SKYLAKE : PE_GENERIC;
}
#else
/* Every 64-bit Arm processor has NEON. */
bool pe_can_run(const pe_kernels *variant) { return is(variant, "neon") || is(variant, "scalar"); }
pe_microarchitecture pe_this_microarchitecture(void) { return PE_GENERIC; }
#endif
