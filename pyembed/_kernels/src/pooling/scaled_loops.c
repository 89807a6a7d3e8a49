/* The pooling loops for rows with a scale and a bias: a unit of their own, to compile beside the
 * others. */
#include "pooling/loop_bodies.h"

PE_EACH_SCALED_FORMAT(DEFINE_LOOPS)

tile_loop *const PE_VARIANT(scaled_loops)[PE_NUM_FORMATS][NUM_POOLING_LOOPS] = {
    PE_EACH_SCALED_FORMAT(LIST_LOOPS)};
