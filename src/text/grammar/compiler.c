#include "text/grammar.h"

#include "base/memory.h"

struct grammar_compiler {
    const tokenizer *tokenizer;
};

grammar_compiler *grammar_compiler_new(const tokenizer *t, int32_t vocab_size, const token_list *eos_tokens) {
    (void)vocab_size;
    (void)eos_tokens;
    grammar_compiler *c = xcalloc(1, sizeof *c);
    c->tokenizer = t;
    return c;
}

void grammar_compiler_free(grammar_compiler *c) {
    free(c);
}

bool grammar_compile(grammar_compiler *c, grammar **out, const reply_demands *demands, kaon_error *err) {
    (void)c;
    *out = NULL;
    if (demands->schema)
        return refuse_field(err, "schema", "schemas cannot be enforced");
    if (demands->calls != CALLS_AUTO)
        return refuse_field(err, "calls", "calls cannot be forced");
    if (demands->reasoning_budget >= 0)
        return refuse_field(err, "budget", "a reasoning budget cannot be enforced");
    return true;
}

void grammar_release(grammar *g) {
    (void)g;
}

token_guide *grammar_start(grammar *g) {
    (void)g;
    return NULL;
}
