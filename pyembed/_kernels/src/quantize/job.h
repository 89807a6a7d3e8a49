/* Encodes the rows of a float matrix. A row that cannot be stored gives PE_BAD_ROW. */
#pragma once

#include "formats/row_format.h"

typedef struct {
    pe_rows source, target;
    bool least_squares;
} pe_quantize;
