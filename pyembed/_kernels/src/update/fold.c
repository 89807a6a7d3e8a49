/* Sums the pieces of hot rows, so that one row can keep every thread busy. */
#include "update/sums.h"

pe_outcome PE_VARIANT(fold)(const void *untyped, pe_task task) {
    const pe_backward *job = untyped;
    const span mine = share_of(job->num_pieces, task);
    for (const pe_piece *piece = job->pieces + mine.begin; piece < job->pieces + mine.end;
         piece++) {
        const summer s = summer_for(job, piece->target);
        sum_sources(&s, piece->target->keys + piece->first, piece->count, piece->sum);
    }
    return PE_DONE;
}
