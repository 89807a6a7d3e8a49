/* The pooling loops for rows of floats: a unit of their own, to compile beside the others. */
#include "pooling/loop_bodies.h"

PE_EACH_FLOAT_FORMAT(DEFINE_LOOPS)

tile_loop *const PE_VARIANT(float_loops)[PE_NUM_FORMATS][NUM_POOLING_LOOPS] = {
    PE_EACH_FLOAT_FORMAT(LIST_LOOPS)};
