/* All that a guide needs to hold a reply to its demands. It never changes once built. */
#pragma once
#include "text/grammar.h"
#include "text/grammar/masks.h"

typedef struct {
    const tokenizer *tokenizer;
    int32_t vocab_size;
    token_list eos_tokens;
    mask_maker *masks;
} reply_vocabulary;

typedef struct {
    rule_set rules;
    int32_t answer, answer_after_reasoning; /* NO_RULE if the answer is free */
    /* These read the reply's bytes. Each is NULL if it is not needed. */
    const automaton *opening;             /* accepts if a free reply has begun to reason */
    const automaton *reasoning;           /* accepts once the reasoning is over */
    const automaton *characters;          /* UTF-8 */
    token_list open_tokens, close_tokens; /* of the reasoning */
    bool starts_in_reasoning;
    bool has_prose; /* the answer is any text, and only its calls are bound */
} reply_rules;

/* Whether a call that the model chooses to make may have a schema to obey. */
bool has_strict_tool(const reply_format *format);

/* `out->rules` has been initialised. The result must be freed even on failure. */
bool reply_rules_build(reply_rules *out, const reply_vocabulary *v, const reply_demands *demands, effort *e);
void reply_rules_free(reply_rules *r);

/* Borrows both. The budget is in tokens, or negative. */
token_guide *reply_guide_new(const reply_rules *rules, const reply_vocabulary *v, int32_t budget);
