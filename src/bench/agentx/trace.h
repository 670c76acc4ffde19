/* A recorded agent session: a tree of conversations, with counts and block ids in place of text. */
#pragma once
#include "bench/agentx/blocks.h"

/* Recorded times that differ by less than this are equal. */
#define TRACE_EPSILON 1e-6

typedef struct {
    double start, end; /* seconds on the trace's clock */
    int32_t n_input, n_output;
    uint64_t model; /* a hash of its name */
    int32_t place;  /* in the file, to settle ties */
    int32_t tip;    /* the node of its last id */
    int32_t n_ids;
    int32_t n_seen;   /* leading ids that an earlier turn of the trace had */
    int32_t n_blocks; /* leading ids that fit in n_input */
    int32_t n_kept;   /* leading blocks that the agent's previous turn had too */
} trace_turn;

typedef struct {
    trace_turn *turns;
    int32_t n_turns;
    int32_t n_system_tokens; /* tools included */
    int32_t parent;          /* an earlier agent, or -1 for the root */
    int32_t spawn_turn;      /* of the parent */
    int32_t join_turn;       /* the parent's turn that waits for this agent, or -1 */
} trace_agent;

typedef struct {
    char *id;
    int32_t block_size;
    block_tree blocks;
    trace_agent *agents; /* the root comes first */
    int32_t n_agents, n_turns;
    int32_t n_orphans; /* sub-agents left out since no turn precedes them */
    int32_t peak_tokens;
} trace;

typedef struct {
    trace *traces;
    int32_t n_traces;
    int32_t n_too_long; /* left out */
} trace_set;

/* Reads a file, or a folder's .json and .jsonl files in the order of their names. A trace whose input and
 * output ever pass max_context is left out, unless that is 0. The set must be freed even after a failure. */
bool trace_set_read(trace_set *set, const char *path, int32_t max_context, kaon_error *err);
void trace_set_free(trace_set *set);

/* The rest is for building a trace. */

/* Splits a flat list into agents. Gives the one that has the earliest turn; the others are its children. */
int32_t trace_add_agents(trace *t, trace_turn *turns, int32_t n_turns, int32_t n_system_tokens);
/* Some turn of the parent must start no later than `start`. */
void trace_attach(trace *t, int32_t child, int32_t parent, double start, double end);
void trace_finish(trace *t);
void trace_free(trace *t);
