/* Kernels keep subnormals even for a caller that flushes them, as torch.set_flush_denormal makes
   it: results must not depend on what else the process has loaded. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
enum { FLUSH_BITS = 1 << 15 | 1 << 6 }; /* MXCSR's flush-to-zero and denormals-are-zero */

static inline uint64_t float_control(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_control(uint64_t bits) { __builtin_ia32_ldmxcsr((unsigned)bits); }
#elif defined(__aarch64__)
enum { FLUSH_BITS = 1 << 24 | 1 << 19 }; /* FPCR's FZ and FZ16 */

static inline uint64_t float_control(void) {
    uint64_t bits;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
}

static inline void set_float_control(uint64_t bits) {
    __asm__ volatile("msr fpcr, %0" : : "r"(bits) : "memory");
}
#else
enum { FLUSH_BITS = 0 };

static inline uint64_t float_control(void) { return 0; }
static inline void set_float_control(uint64_t bits) { (void)bits; }
#endif

/* Returns the bits to give to `flush_again`. */
static inline uint64_t stop_flushing(void) {
    const uint64_t control = float_control();
    if (control & FLUSH_BITS) set_float_control(control & ~(uint64_t)FLUSH_BITS);
    return control & FLUSH_BITS;
}

static inline void flush_again(uint64_t bits) {
    if (bits) set_float_control(float_control() | bits);
}
