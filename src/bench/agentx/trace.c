#include "bench/agentx/trace.h"

#include "base/memory.h"
#include "base/numbers.h"

enum { LONG_SILENCE_SECONDS = 3600 };

static int compare_turns(const void *a, const void *b) {
    const trace_turn *x = a, *y = b;
    return x->start != y->start ? (x->start > y->start) - (x->start < y->start) : x->place - y->place;
}

/* Uses are numbered through the whole trace, so that the marks of an earlier list never count. */
static void mark_last_uses(trace *t, const trace_turn *turns, int32_t n_turns) {
    block_node *nodes = t->blocks.nodes;
    for (int32_t i = n_turns - 1; i >= 0; i--) {
        int32_t use = t->n_turns + i + 1;
        for (int32_t node = turns[i].tip; nodes[node].last_use < use; node = nodes[node].parent)
            nodes[node].last_use = use;
    }
}

/* After a long silence, a turn that keeps little of a prompt is a new session on the same system prompt. */
static bool may_follow(const trace_turn *last, const trace_turn *turn, int32_t n_shared) {
    double gap = turn->start - last->end;
    return n_shared && last->model == turn->model && gap > -TRACE_EPSILON &&
           (gap <= LONG_SILENCE_SECONDS || 2 * n_shared >= last->n_ids);
}

/* Gives the chain that the turn continues, or -1. A chain's anchor is the deepest node of its last prompt
 * that is still to be used, so a turn that passes through the anchor takes nothing from a later one. */
static int32_t find_chain(const trace *t, int32_t first, int32_t *anchors, const trace_turn *turn) {
    const block_node *nodes = t->blocks.nodes;
    int32_t *path = block_tree_path(&t->blocks, turn->tip);
    int32_t extended = -1, extended_depth = 0, shortened = -1, deepest = 0;
    for (int32_t chain = 0; first + chain < t->n_agents; chain++) {
        const trace_agent *agent = &t->agents[first + chain];
        const trace_turn *last = &agent->turns[agent->n_turns - 1];
        while (nodes[anchors[chain]].last_use <= t->n_turns)
            anchors[chain] = nodes[anchors[chain]].parent;
        int32_t depth = nodes[anchors[chain]].depth;
        if (depth > turn->n_ids || path[depth] != anchors[chain])
            continue;
        bool follows = may_follow(last, turn, depth);
        if (follows && anchors[chain] == last->tip && depth > extended_depth) {
            extended = chain;
            extended_depth = depth;
        }
        /* Only the chain that shares the most can have been shortened to this turn. */
        if (depth > deepest || (depth == deepest && shortened < 0)) {
            shortened = follows ? chain : -1;
            deepest = depth;
        }
    }
    free(path);
    int32_t best = extended >= 0 ? extended : shortened;
    /* Without ids there is no sign of another agent. Nor is there after an opening request that nothing
     * builds on, such as one for a title. */
    bool after_opening = t->n_agents == first + 1 && !anchors[0] &&
                         (t->agents[first].n_turns == 1 || !t->agents[first].turns[0].n_ids);
    return t->n_agents > first && (!turn->n_ids || after_opening) ? 0 : best;
}

static int32_t count_shared_ids(const block_tree *tree, int32_t a, int32_t b) {
    while (a != b)
        if (tree->nodes[a].depth > tree->nodes[b].depth)
            a = tree->nodes[a].parent;
        else
            b = tree->nodes[b].parent;
    return tree->nodes[a].depth;
}

static void append_turn(trace_agent *agent, const trace_turn *turn, int32_t n_shared) {
    agent->turns = xrealloc(agent->turns, (agent->n_turns + 1) * sizeof *agent->turns);
    trace_turn *added = &agent->turns[agent->n_turns++];
    *added = *turn;
    added->n_kept = agent->n_turns > 1 ? min_int(n_shared, min_int(added[-1].n_blocks, turn->n_blocks)) : 0;
}

int32_t trace_add_agents(trace *t, trace_turn *turns, int32_t n_turns, int32_t n_system_tokens) {
    qsort(turns, n_turns, sizeof *turns, compare_turns);
    mark_last_uses(t, turns, n_turns);
    int32_t first = t->n_agents;
    int32_t *anchors = xcalloc(n_turns, sizeof *anchors);
    for (const trace_turn *turn = turns; turn < turns + n_turns; turn++, t->n_turns++) {
        int32_t chain = find_chain(t, first, anchors, turn);
        if (chain < 0) {
            chain = t->n_agents++ - first;
            t->agents = xrealloc(t->agents, t->n_agents * sizeof *t->agents);
            t->agents[first + chain] =
                (trace_agent){.n_system_tokens = n_system_tokens, .parent = -1, .join_turn = -1};
        }
        append_turn(&t->agents[first + chain], turn, t->blocks.nodes[anchors[chain]].depth);
        if (turn->n_ids)
            anchors[chain] = turn->tip;
    }
    free(anchors);
    for (int32_t i = first + 1; i < t->n_agents; i++) {
        trace_agent *hidden = &t->agents[i];
        /* No marker guards a system message, so it takes only what is known to be the common one. */
        int64_t n_shared = count_shared_ids(&t->blocks, t->agents[first].turns[0].tip, hidden->turns[0].tip);
        hidden->n_system_tokens = (int32_t)min_i64(n_system_tokens, n_shared * t->block_size);
        trace_attach(t, i, first, hidden->turns[0].start, hidden->turns[hidden->n_turns - 1].end);
    }
    return first;
}

void trace_attach(trace *t, int32_t child, int32_t parent, double start, double end) {
    trace_agent *agent = &t->agents[child];
    const trace_agent *above = &t->agents[parent];
    int32_t turn = 1;
    while (turn < above->n_turns && above->turns[turn].start <= start + TRACE_EPSILON)
        turn++;
    agent->parent = parent;
    agent->spawn_turn = turn - 1;
    while (turn < above->n_turns && above->turns[turn].start < end - TRACE_EPSILON)
        turn++;
    agent->join_turn = turn < above->n_turns ? turn : -1;
}

typedef struct {
    trace_turn *turn;
} turn_reference;

static int compare_references(const void *a, const void *b) {
    return compare_turns(((const turn_reference *)a)->turn, ((const turn_reference *)b)->turn);
}

static void count_seen_ids(const block_tree *tree, key_map *seen, trace_turn *turn) {
    int32_t *path = block_tree_path(tree, turn->tip);
    while (turn->n_seen < turn->n_ids && *key_map_find(seen, tree->nodes[path[turn->n_seen + 1]].id))
        turn->n_seen++;
    for (int32_t i = turn->n_seen; i < turn->n_ids; i++)
        *key_map_find(seen, tree->nodes[path[i + 1]].id) = 1;
    free(path);
}

void trace_finish(trace *t) {
    key_map_free(&t->blocks.children);
    turn_reference *order = xcalloc(t->n_turns, sizeof *order);
    int32_t n = 0;
    for (trace_agent *agent = t->agents; agent < t->agents + t->n_agents; agent++)
        for (int32_t i = 0; i < agent->n_turns; i++)
            order[n++].turn = &agent->turns[i];
    qsort(order, n, sizeof *order, compare_references);
    key_map seen = {0};
    for (int32_t i = 0; i < n; i++) {
        count_seen_ids(&t->blocks, &seen, order[i].turn);
        t->peak_tokens = max_int(t->peak_tokens, order[i].turn->n_input + order[i].turn->n_output);
    }
    key_map_free(&seen);
    free(order);
}

void trace_free(trace *t) {
    for (int32_t i = 0; i < t->n_agents; i++)
        free(t->agents[i].turns);
    free(t->agents);
    block_tree_free(&t->blocks);
    free(t->id);
}
