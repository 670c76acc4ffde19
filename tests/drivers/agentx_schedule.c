/* drive_agentx_schedule TRACES LANES ONCE WARMUPS TIME_SCALE DURATION GRACE SEED
 * Runs the replay's schedule on a made-up clock, where a turn takes a second for each recorded output token.
 * Prints a JSON line for each turn sent, and one for each change of phase. */
#include "base/memory.h"
#include "bench/agentx/schedule.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    dispatch dispatch;
    double end;
} flight;

typedef struct {
    flight *flights;
    int n;
} fake_server;

static void accept_turn(fake_server *server, const dispatch *d, double now) {
    server->flights = xrealloc(server->flights, (server->n + 1) * sizeof *server->flights);
    server->flights[server->n++] = (flight){*d, now + dispatch_turn(d)->n_output};
    printf("{\"at\": %.17g, \"trace\": \"%s\", \"lane\": %d, \"play\": %d, \"agent\": %d, \"turn\": %d, "
           "\"place\": %d, \"tokens\": %d, \"warmup\": %s}\n",
           now, d->trace->id, d->lane, d->play, d->agent, d->turn, dispatch_turn(d)->place,
           dispatch_turn(d)->n_input, d->warmup ? "true" : "false");
}

/* Gives the time of the next event, and ends the turn if that is what it is. */
static double advance(fake_server *server, schedule *s) {
    flight *first = NULL;
    for (int i = 0; i < server->n; i++)
        if (!first || server->flights[i].end < first->end)
            first = &server->flights[i];
    if (!first || first->end > schedule_wake_time(s))
        return schedule_wake_time(s);
    flight ended = *first;
    *first = server->flights[--server->n];
    schedule_end_turn(s, &ended.dispatch, false, ended.end);
    return ended.end;
}

static bool simulate(schedule *s) {
    fake_server server = {0};
    double now = 0;
    while (isfinite(now)) {
        for (dispatch d; schedule_take(s, now, &d);)
            accept_turn(&server, &d, now);
        if (schedule_get_phase(s) == SCHEDULE_OVER)
            break;
        if (schedule_get_phase(s) == SCHEDULE_READY) {
            printf("{\"measuring\": %.17g}\n", now);
            schedule_measure(s, now);
        } else {
            now = advance(&server, s);
        }
    }
    printf("{\"over\": %.17g, \"cut_off\": %d}\n", now, server.n);
    free(server.flights);
    return isfinite(now);
}

int main(int argc, char **argv) {
    if (argc != 9)
        return 2;
    schedule_options options = {.n_lanes = (int32_t)strtol(argv[2], NULL, 10),
                                .once = strtol(argv[3], NULL, 10),
                                .n_warmups = (int32_t)strtol(argv[4], NULL, 10),
                                .time_scale = strtod(argv[5], NULL),
                                .duration = strtod(argv[6], NULL),
                                .grace = strtod(argv[7], NULL),
                                .seed = strtol(argv[8], NULL, 10)};
    trace_set traces;
    kaon_error err;
    bool ok = trace_set_read(&traces, argv[1], 0, &err);
    if (ok) {
        schedule *s = schedule_new(&traces, &options);
        ok = simulate(s);
        schedule_free(s);
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    trace_set_free(&traces);
    return !ok;
}
