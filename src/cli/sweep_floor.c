#include "cli/sweep_floor.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/model_files.h"
#include "engine/floor.h"

/* Measured once, so that the points of a curve share it. */
static ceilings steady_cpu_ceilings(int32_t threads, int32_t n_ranks) {
    static ceilings measured;
    static int32_t measured_threads, measured_ranks;
    if (measured_threads != threads || measured_ranks != n_ranks)
        measured = cpu_ceilings(threads, n_ranks);
    measured_threads = threads;
    measured_ranks = n_ranks;
    return measured;
}

/* Each rank's output tokens a second, and the ceilings behind that. */
static bool find_rate(double *rate, ceilings *c, const kaon_options *options, const char *device_name,
                      const floor_load *load, kaon_error *err) {
    const ceilings *card = gpu_ceilings(device_name);
    if (!card && !starts_with(device_name, "CPU"))
        return refuse(err, "the ceilings of %s are not known", device_name);
    json_t *config = model_files_read(options, NULL, err);
    if (!config)
        return false;
    deployment p;
    bool ok = deployment_read(&p, options, card ? DEVICE_CUDA : DEVICE_CPU, NULL, config, err);
    if (ok) {
        *c = card ? *card : steady_cpu_ceilings(p.threads, p.place.n_ranks);
        *rate = floor_output_rate(&p, c, load) / p.place.n_ranks;
    }
    deployment_free(&p);
    json_decref(config);
    return ok;
}

static json_t *describe_floor(const kaon_options *engine, const floor_query *q, kaon_error *err) {
    floor_load load = {q->n_clients, q->input_len, q->output_len, q->acceptance_length};
    ceilings c;
    double rate = 0;
    if (!find_rate(&rate, &c, engine, q->device, &load, err))
        return NULL;
    return json_pack("{sf sf sf sf sf ss sf}", "tput_per_gpu", rate * (1 + q->input_len / q->output_len),
                     "output_tput_per_gpu", rate, "input_len", q->input_len, "output_len", q->output_len,
                     "acceptance_length", q->acceptance_length, "ceilings", c.name, "read_bytes_per_second",
                     c.read_bytes_per_second);
}

/* The server's own tables read its command line, so that the floor is of what it ran. */
json_t *find_sweep_floor(const floor_query *query, kaon_error *err) {
    enum { N_NAME_WORDS = 2 };
    int argc = (int)json_array_size(query->server_command) - N_NAME_WORDS;
    char **argv = xcalloc(argc, sizeof *argv);
    for (int i = 0; i < argc; i++)
        argv[i] = (char *)json_string_value(json_array_get(query->server_command, i + N_NAME_WORDS));
    kaon_options engine;
    kaon_options_init(&engine);
    void *http = xcalloc(1, serve_command.settings_size);
    option_target targets[] = {{&engine_options, &engine}, {&serve_command.options, http}};
    log_set_level(LOG_ERROR);
    bool parsed = options_parse(targets, COUNT_OF(targets), argc, argv, err);
    json_t *floor = parsed ? describe_floor(&engine, query, err) : NULL;
    log_set_level(LOG_INFO);
    options_free(targets, COUNT_OF(targets));
    free(http);
    free(argv);
    return floor;
}
