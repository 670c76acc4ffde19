/* Decides which turn goes out when. It has no clock or socket: the caller gives the time, in seconds. */
#pragma once
#include "bench/agentx/trace.h"

typedef struct schedule schedule;

typedef struct {
    int32_t n_lanes;
    bool once;         /* each trace one time from turn 0, with no warm-up */
    int32_t n_warmups; /* for each lane, after the turns that restore its state */
    double time_scale; /* a factor on recorded gaps */
    double duration;   /* of the measurement; may be infinite */
    double grace;      /* how long requests may go on after that */
    int64_t seed;
} schedule_options;

typedef enum {
    SCHEDULE_WARMING,
    SCHEDULE_READY, /* waits for schedule_measure */
    SCHEDULE_MEASURING,
    SCHEDULE_DRAINING,
    SCHEDULE_OVER, /* whatever is still in flight is to be cancelled */
} schedule_phase;

typedef struct {
    const trace *trace;
    int32_t lane, play; /* plays are numbered through the run */
    int32_t agent, turn;
    bool warmup;
} dispatch;

static inline const trace_turn *dispatch_turn(const dispatch *d) {
    return &d->trace->agents[d->agent].turns[d->turn];
}

/* Borrows the traces. */
schedule *schedule_new(const trace_set *traces, const schedule_options *options);
void schedule_free(schedule *s);

/* Gives a turn that is due, and counts it as in flight. Call it until it gives none, and then read the phase.
 */
bool schedule_take(schedule *s, double now, dispatch *out);
/* A turn that failed has ended too. An agent that gives up sends no more turns, and starts no more children.
 */
void schedule_end_turn(schedule *s, const dispatch *d, bool gives_up, double now);
void schedule_measure(schedule *s, double now);
schedule_phase schedule_get_phase(const schedule *s);
/* When schedule_take next has something to do if no turn ends first. May be infinite. */
double schedule_wake_time(const schedule *s);
