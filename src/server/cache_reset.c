/* POST /reset_prefix_cache. */
#include "server/service.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <string.h>
#include <strings.h>

/* Leaves *out alone if the parameter is absent. */
static bool read_switch(const struct evkeyvalq *query, const char *name, bool *out, kaon_error *err) {
    const char *value = evhttp_find_header(query, name);
    if (!value)
        return true;
    *out = strcasecmp(value, "true") == 0 || strcmp(value, "1") == 0;
    return *out || strcasecmp(value, "false") == 0 || strcmp(value, "0") == 0 ||
           refuse_field(err, name, "%s must be true or false", name);
}

/* vLLM's reset_running_requests only makes its reset succeed under load, which ours does anyway. */
static bool read_query(const char *text, bool *keep_host_tier, kaon_error *err) {
    struct evkeyvalq query;
    if (evhttp_parse_query_str(text, &query) != 0)
        return refuse(err, "the query must be NAME=VALUE pairs");
    bool external = !*keep_host_tier, running = false;
    bool ok = read_switch(&query, "reset_external", &external, err) &&
              read_switch(&query, "reset_running_requests", &running, err);
    evhttp_clear_headers(&query);
    *keep_host_tier = !external;
    return ok;
}

bool handle_reset_prefix_cache(call *c, kaon_error *err) {
    bool in_body = false;
    if (!json_get_bool(c->body, "keep_host_tier", &in_body, err))
        return false;
    bool keep_host_tier = in_body;
    if (c->query && !read_query(c->query, &keep_host_tier, err))
        return false;
    if (json_member(c->body, "keep_host_tier") && keep_host_tier != in_body)
        return refuse_field(err, "keep_host_tier", "keep_host_tier contradicts reset_external");
    if (!check_healthy(c->service, err))
        return false;
    engine_reset_cache(c->service->engine, keep_host_tier);
    buffer_puts(&c->reply, "{\"success\":true}");
    return true;
}
