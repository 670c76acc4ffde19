/* The engine's counters and histograms. Its thread writes them, and any thread may read. */
#pragma once
#include "engine/request.h"

#include <pthread.h>

typedef struct {
    pthread_mutex_t lock;
    engine_stats values;
} stats_book;

void stats_init(stats_book *book);
void stats_free(stats_book *book);
void stats_read(stats_book *book, engine_stats *out);

void stats_set_load(stats_book *book, sched_load load);
void stats_set_unhealthy(stats_book *book);
/* Also keeps the request's times. `step` is NULL unless the event comes from one. */
void stats_count_event(stats_book *book, open_request *r, const kaon_event *event, const sched_update *step,
                       double now);
