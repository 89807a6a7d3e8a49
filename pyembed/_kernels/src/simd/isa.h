/* The ISA that this unit is compiled for. The build names it in PE_ISA. */
#pragma once

#define PE_QUOTE(word) #word
#define PE_TEXT(word) PE_QUOTE(word)
#define PE_PASTE(isa, name) pe_##isa##_##name
#define PE_SYMBOL(isa, name) PE_PASTE(isa, name)

#define PE_ISA_NAME PE_TEXT(PE_ISA)
/* The linker's name for this ISA's copy of something, such as pe_avx2_pooling. */
#define PE_VARIANT(name) PE_SYMBOL(PE_ISA, name)

/* Lets tools/check_isa.py tell which functions in the linked library are whose. */
static const char marker __asm__("variant_" PE_ISA_NAME) __attribute__((used)) = 0;

/* clang-format off */
#include PE_TEXT(simd/PE_ISA.h)
/* clang-format on */
