/* Compiled once for each ISA. The build defines PE_ISA, PE_TABLE, PE_LANES and PE_VEC_HEADER. */
#include "bag.h"
#include "gather.h"
#include "jagged.h"
#include "quantize.h"
#include "reorder.h"
#include "sequence.h"

/* Lets tools/check_isa.py tell which functions in the linked library are whose. */
static const char marker __asm__("variant_" PE_ISA) __attribute__((used)) = 0;

const pe_kernels PE_TABLE = {
    .isa = PE_ISA,
    .pooled = pooled_lookup,
    .sequence = sequence_lookup,
    .quantize = quantize_rows,
    .cumsum = lengths_to_offsets,
    .reorder = reorder_segments,
    .pad = pad_segments,
    .bucketize = bucketize_ids,
    .gather = gather_items,
};
