/* Encodes the rows of a float matrix. A row that cannot be stored gives PE_BAD_ROW. */
#pragma once

#include "formats/row_format.h"

/* How integer rows get their scale and bias. */
typedef enum {
    PE_AS_PEERS,      /* from the row's range, byte for byte as in PyTorch and FBGEMM */
    PE_RESCUED_RANGE, /* the same, but for the rows that rescue.h mends */
    PE_LEAST_SQUARES,
} pe_fit;

/* A row's peak is its largest magnitude. These are bits of floats, and leave out rows of zeros. */
typedef struct {
    uint32_t least, greatest;
} pe_peaks;

typedef struct {
    pe_rows source, target;
    pe_fit fit;
    /* If set, float rows widen it, and a finite row that is too large is spoilt but no fault. */
    pe_peaks *peaks;
} pe_quantize;
