/* Compiles what a request demands of its reply into guides. */
#pragma once
#include "text/reply.h"
#include "text/token_guide.h"
#include "text/tokenizer.h"

/* A vocabulary's tables and the grammars that were compiled lately. Any thread may use it. It is cheap until
 * its first grammar. The tokenizer must outlive it, and it must outlive its grammars. */
typedef struct grammar_compiler grammar_compiler;

/* `vocab_size` is the model's, which sets the masks' size. */
grammar_compiler *grammar_compiler_new(const tokenizer *t, int32_t vocab_size, const token_list *eos_tokens);
void grammar_compiler_free(grammar_compiler *c);

typedef enum { CALLS_AUTO, CALLS_REQUIRED, CALLS_NAMED } call_demand;

/* Members are borrowed only for grammar_compile. */
typedef struct {
    reply_format format;
    int32_t reasoning_budget; /* tokens; -1 for no limit */
    const json_t *schema; /* of the answer, or NULL. With tools and CALLS_AUTO, calls may take its place */
    call_demand calls;    /* under CALLS_AUTO, only tools that say "strict": true are held to their schemas */
    const char *function; /* for CALLS_NAMED */
} reply_demands;

typedef struct grammar grammar;

/* Leaves *out NULL if nothing needs enforcing. A keyword that cannot be enforced is refused by name, with
 * err->field "schema" or "tools"; a demand that the model's syntax cannot meet, with "calls" or "budget". */
bool grammar_compile(grammar_compiler *c, grammar **out, const reply_demands *demands, kaon_error *err);
/* NULL is fine. Its guides must have been freed. */
void grammar_release(grammar *g);
/* A guide at the start of a reply. Any thread may ask. */
token_guide *grammar_start(grammar *g);
