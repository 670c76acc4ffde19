#include "bench/agentx/schedule.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <math.h>

enum { TREE_IDLE_SECONDS = 300, SYSTEM_IDLE_SECONDS = 10, WARMUP_DRAIN_SECONDS = 1800 };

typedef enum { UNBORN, WAITING, IN_FLIGHT, DONE } stream_state;

/* One agent's progress through one play. */
typedef struct {
    stream_state state;
    int32_t turn;  /* the next, or the one in flight */
    double due;    /* before the measurement, counted from its start */
    bool restores; /* the turn before is sent first, so that the server has its state */
    bool joining;  /* waits for a child */
} stream;

typedef struct {
    const trace *trace; /* NULL once there is no more to play */
    stream *streams;    /* [n_agents] */
    int32_t play, n_in_flight, n_warmups_left;
    int32_t next; /* the stream that goes first, or -1 */
} lane;

struct schedule {
    const trace_set *traces;
    schedule_options options;
    schedule_phase phase;
    double deadline; /* of the phase */
    lane *lanes;
    int32_t n_plays, n_in_flight;
};

static bool before_measurement(const schedule *s) {
    return s->phase < SCHEDULE_MEASURING;
}

/* Think time does not pass in a warm-up: each stream enters the measurement with its whole gap ahead. */
static void wait_for(const schedule *s, stream *st, double now, double recorded_gap) {
    st->state = WAITING;
    st->due = (before_measurement(s) ? 0 : now) + fmax(recorded_gap, 0) * s->options.time_scale;
}

/* A warm-up has no delays, so it keeps the recorded order. */
static double rank_of(const schedule *s, const lane *l, int32_t agent) {
    const stream *st = &l->streams[agent];
    return s->phase == SCHEDULE_WARMING ? l->trace->agents[agent].turns[st->turn].start : st->due;
}

static void choose_next(const schedule *s, lane *l) {
    int32_t n = l->trace ? l->trace->n_agents : 0;
    bool restoring = false;
    for (int32_t i = 0; i < n; i++) {
        const trace_agent *agent = &l->trace->agents[i];
        l->streams[i].joining = false;
        restoring |= l->streams[i].restores && s->phase == SCHEDULE_WARMING;
        if (agent->join_turn >= 0 && l->streams[i].state != DONE &&
            l->streams[agent->parent].turn >= agent->join_turn)
            l->streams[agent->parent].joining = true;
    }
    l->next = -1;
    bool may_advance = s->phase != SCHEDULE_WARMING || l->n_warmups_left > 0;
    for (int32_t i = 0; i < n; i++) {
        const stream *st = &l->streams[i];
        if (st->state == WAITING && (restoring ? st->restores : may_advance && !st->joining) &&
            (l->next < 0 || rank_of(s, l, i) < rank_of(s, l, l->next)))
            l->next = i;
    }
}

static void start_play(schedule *s, lane *l, double now) {
    free(l->streams);
    l->streams = NULL;
    l->trace = NULL;
    if (s->options.once && s->n_plays == s->traces->n_traces)
        return;
    l->play = s->n_plays++;
    l->trace = &s->traces->traces[l->play % s->traces->n_traces];
    l->streams = xcalloc(l->trace->n_agents, sizeof *l->streams);
    wait_for(s, &l->streams[0], now, 0);
}

/* Puts the lane at an instant in the middle half of its trace. The last turn never starts before that. */
static void skip_ahead(const schedule *s, lane *l) {
    const trace *t = l->trace;
    double first = t->agents[0].turns[0].start, last = first;
    for (const trace_agent *agent = t->agents; agent < t->agents + t->n_agents; agent++)
        last = fmax(last, agent->turns[agent->n_turns - 1].start);
    double share = 0.25 + 0.5 * unit_float(mix64(mix64((uint64_t)s->options.seed) + (uint64_t)l->play));
    double instant = first + share * (last - first);
    for (int32_t i = 0; i < t->n_agents; i++) {
        const trace_agent *agent = &t->agents[i];
        stream *st = &l->streams[i];
        while (st->turn < agent->n_turns && agent->turns[st->turn].start < instant)
            st->turn++;
        if (st->turn == agent->n_turns) {
            st->state = DONE;
        } else if (st->turn || !i || l->streams[agent->parent].turn > agent->spawn_turn) {
            wait_for(s, st, 0, agent->turns[st->turn].start - instant);
            st->restores = st->turn > 0;
        }
    }
}

schedule *schedule_new(const trace_set *traces, const schedule_options *options) {
    schedule *s = xmalloc(sizeof *s);
    *s = (schedule){.traces = traces,
                    .options = *options,
                    .phase = options->once ? SCHEDULE_READY : SCHEDULE_WARMING,
                    .deadline = INFINITY,
                    .lanes = xcalloc(options->n_lanes, sizeof *s->lanes)};
    for (lane *l = s->lanes; l < s->lanes + options->n_lanes; l++) {
        l->n_warmups_left = options->n_warmups;
        start_play(s, l, 0);
        if (l->trace && !options->once)
            skip_ahead(s, l);
        choose_next(s, l);
    }
    return s;
}

void schedule_free(schedule *s) {
    for (int32_t i = 0; i < s->options.n_lanes; i++)
        free(s->lanes[i].streams);
    free(s->lanes);
    free(s);
}

static double due_time(const lane *l) {
    return l->next < 0 ? INFINITY : l->streams[l->next].due;
}

static lane *earliest_lane(const schedule *s) {
    lane *earliest = s->lanes;
    for (lane *l = s->lanes; l < s->lanes + s->options.n_lanes; l++)
        if (due_time(l) < due_time(earliest))
            earliest = l;
    return earliest;
}

static void shift_timers(lane *l, double seconds) {
    for (int32_t i = 0; l->trace && i < l->trace->n_agents; i++)
        l->streams[i].due += seconds;
}

static void limit_tree_idleness(lane *l, double now) {
    if (!l->n_in_flight && l->next >= 0)
        shift_timers(l, fmin(0, now + TREE_IDLE_SECONDS - due_time(l)));
}

static void limit_system_idleness(schedule *s, double now) {
    double shift = s->n_in_flight ? 0 : now + SYSTEM_IDLE_SECONDS - due_time(earliest_lane(s));
    for (int32_t i = 0; shift < 0 && isfinite(shift) && i < s->options.n_lanes; i++)
        shift_timers(&s->lanes[i], shift);
}

void schedule_measure(schedule *s, double now) {
    s->phase = SCHEDULE_MEASURING;
    s->deadline = now + s->options.duration;
    for (lane *l = s->lanes; l < s->lanes + s->options.n_lanes; l++) {
        shift_timers(l, now);
        choose_next(s, l);
        limit_tree_idleness(l, now);
    }
    limit_system_idleness(s, now);
}

/* A child that began while the turn ran counts from the turn's start, and any other from its end. */
static void spawn_children(const schedule *s, lane *l, const dispatch *d, bool ended, double now) {
    const trace_turn *turn = dispatch_turn(d);
    for (int32_t i = d->agent + 1; i < l->trace->n_agents; i++) {
        const trace_agent *child = &l->trace->agents[i];
        double start = child->turns[0].start;
        if (child->parent == d->agent && child->spawn_turn == d->turn && l->streams[i].state == UNBORN &&
            (ended || start < turn->end - TRACE_EPSILON))
            wait_for(s, &l->streams[i], now, start - (ended ? turn->end : turn->start));
    }
}

static void send_next(schedule *s, lane *l, double now, dispatch *out) {
    stream *st = &l->streams[l->next];
    *out = (dispatch){.trace = l->trace,
                      .lane = (int32_t)(l - s->lanes),
                      .play = l->play,
                      .agent = l->next,
                      .turn = st->turn - st->restores,
                      .warmup = s->phase == SCHEDULE_WARMING};
    st->state = IN_FLIGHT;
    l->n_in_flight++;
    s->n_in_flight++;
    l->n_warmups_left -= out->warmup && !st->restores;
    spawn_children(s, l, out, false, now);
    choose_next(s, l);
}

static bool warmups_remain(const schedule *s) {
    for (const lane *l = s->lanes; l < s->lanes + s->options.n_lanes; l++)
        if (l->n_warmups_left || l->next >= 0)
            return true;
    return false;
}

static void update_phase(schedule *s, double now) {
    if (s->phase == SCHEDULE_WARMING && !warmups_remain(s)) {
        s->deadline = fmin(s->deadline, now + WARMUP_DRAIN_SECONDS);
        if (!s->n_in_flight || now >= s->deadline)
            s->phase = SCHEDULE_READY;
    }
    if (s->phase == SCHEDULE_MEASURING &&
        (now >= s->deadline || (!s->n_in_flight && earliest_lane(s)->next < 0))) {
        s->phase = SCHEDULE_DRAINING;
        s->deadline += s->options.grace;
    }
    if (s->phase == SCHEDULE_DRAINING && (!s->n_in_flight || now >= s->deadline))
        s->phase = SCHEDULE_OVER;
}

bool schedule_take(schedule *s, double now, dispatch *out) {
    update_phase(s, now);
    lane *l = earliest_lane(s);
    bool due =
        s->phase == SCHEDULE_WARMING ? l->next >= 0 : s->phase == SCHEDULE_MEASURING && due_time(l) <= now;
    if (due)
        send_next(s, l, now, out);
    return due;
}

static void drop_orphans(lane *l) {
    for (int32_t i = 1; i < l->trace->n_agents; i++)
        if (l->streams[i].state == UNBORN && l->streams[l->trace->agents[i].parent].state == DONE)
            l->streams[i].state = DONE;
}

static bool play_is_over(const lane *l) {
    for (int32_t i = 0; i < l->trace->n_agents; i++)
        if (l->streams[i].state != DONE)
            return false;
    return true;
}

void schedule_end_turn(schedule *s, const dispatch *d, bool gives_up, double now) {
    lane *l = &s->lanes[d->lane];
    stream *st = &l->streams[d->agent];
    const trace_turn *turn = dispatch_turn(d);
    l->n_in_flight--;
    s->n_in_flight--;
    if (gives_up || d->turn + 1 == l->trace->agents[d->agent].n_turns)
        st->state = DONE;
    else if (st->restores)
        st->state = WAITING;
    else
        wait_for(s, st, now, turn[1].start - turn->end);
    st->turn = d->turn + 1;
    st->restores = false;
    spawn_children(s, l, d, true, now);
    drop_orphans(l);
    if (play_is_over(l))
        start_play(s, l, now);
    choose_next(s, l);
    if (s->phase == SCHEDULE_MEASURING) {
        limit_tree_idleness(l, now);
        limit_system_idleness(s, now);
    }
}

schedule_phase schedule_get_phase(const schedule *s) {
    return s->phase;
}

double schedule_wake_time(const schedule *s) {
    if (s->phase == SCHEDULE_READY || s->phase == SCHEDULE_OVER)
        return INFINITY;
    return s->phase == SCHEDULE_MEASURING ? fmin(s->deadline, due_time(earliest_lane(s))) : s->deadline;
}
