#include "runtime/cpu.h"

#include <stddef.h>

extern const pe_kernels pe_scalar_kernels;

#ifdef __x86_64__
#include <cpuid.h>

extern const pe_kernels pe_avx512_kernels, pe_avx2_kernels, pe_sse4_kernels;
static const pe_kernels *const variants[] = {&pe_avx512_kernels, &pe_avx2_kernels, &pe_sse4_kernels,
                                             &pe_scalar_kernels};

static bool has(unsigned features, unsigned wanted) { return (features & wanted) == wanted; }

/* Asks the processor itself: an emulator passes on its host's /proc/cpuinfo unchanged. */
bool pe_can_run(const pe_kernels *variant) {
    if (variant == &pe_scalar_kernels) return true;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d)) return false;
    if (!has(c, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return false;
    if (variant == &pe_sse4_kernels) return true;

    if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned saved_by_os;
    __asm__ volatile("xgetbv" : "=a"(saved_by_os), "=d"(d) : "c"(0));
    if (!has(saved_by_os, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    if (!has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return false;
    if (variant == &pe_avx2_kernels) return true;

    return has(saved_by_os, SAVES_ZMM) &&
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
        return family == ZEN_3_AND_4 && !has_gfni ? PE_GENERIC : PE_ZEN_4;
    }
    return vendor == signature_INTEL_ebx && !has_gfni ? PE_SKYLAKE : PE_GENERIC;
}
#else
static const pe_kernels *const variants[] = {&pe_scalar_kernels};

bool pe_can_run(const pe_kernels *variant) { return variant == &pe_scalar_kernels; }
pe_microarchitecture pe_this_microarchitecture(void) { return PE_GENERIC; }
#endif

const pe_kernels *pe_variant(int rank) {
    return (size_t)rank < sizeof variants / sizeof *variants ? variants[rank] : NULL;
}
