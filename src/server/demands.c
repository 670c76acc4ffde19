#include "server/demands.h"

#include "server/fields.h"

/* The field of a demand that says where the reply ends, or NULL. */
static const char *ending_demand(const reply_demands *demands, const char *schema_field) {
    if (demands->calls != CALLS_AUTO)
        return "tool_choice";
    return demands->schema ? schema_field : NULL;
}

static bool check_may_end(const kaon_request *settings, const char *demand, kaon_error *err) {
    const char *field = settings->ignore_eos ? "ignore_eos" : settings->min_tokens ? "min_tokens" : NULL;
    return !field || !demand ||
           refuse_field(err, field, "%s cannot be combined with %s, which decides where the reply ends",
                        field, demand);
}

bool enforce_demands(call *c, const reply_demands *demands, const char *schema_field,
                     const char *budget_field, kaon_error *err) {
    generation_request *g = &c->generation;
    if (!check_may_end(&g->settings, ending_demand(demands, schema_field), err))
        return false;
    if (!grammar_compile(c->service->grammars, &g->grammar, demands, err)) {
        rename_field(err, "schema", schema_field);
        rename_field(err, "calls", "tool_choice");
        rename_field(err, "budget", budget_field);
        return false;
    }
    /* Until min_tokens the stop tokens are banned, which could leave nothing of a mask. */
    if (g->grammar && g->settings.min_tokens && g->settings.n_stop_tokens)
        return refuse_field(err, "min_tokens",
                            "min_tokens and stop_token_ids together cannot be combined with a thinking "
                            "budget or a strict tool");
    return !g->grammar || engine_get_limits(c->service->engine)->forced_length == 0 ||
           refuse(err, "this server forces the acceptance of drafts, so it cannot enforce a schema, a tool "
                       "choice, a strict tool or a thinking budget");
}
