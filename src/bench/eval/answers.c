#include "bench/eval/answers.h"

#include "base/memory.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

const char *const match_names[N_MATCHES] = {"strict", "flexible"};

static const char *const patterns[N_MATCHES] = {
    [MATCH_STRICT] = "#### (-?[0-9.,]+)",
    [MATCH_FLEXIBLE] = "(-?[$0-9.,]{2,}|-?[0-9]+)",
};

char *answer_extract(match_kind kind, const char *text, size_t len) {
    int problem;
    PCRE2_SIZE problem_at;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)patterns[kind], PCRE2_ZERO_TERMINATED, 0, &problem, &problem_at, NULL);
    pcre2_match_data *match = pcre2_match_data_create(2, NULL);
    if (!code || !match)
        abort(); /* out of memory: the patterns are fixed */
    size_t start = 0, end = 0;
    while (pcre2_match(code, (PCRE2_SPTR)text, len, end, 0, match, NULL) > 0) {
        start = pcre2_get_ovector_pointer(match)[2];
        end = pcre2_get_ovector_pointer(match)[3];
    }
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return end ? xsprintf("%.*s", (int)(end - start), text + start) : NULL;
}

char *answer_normalise(const char *text) {
    static const char marker[] = "#### ";
    const size_t marker_len = sizeof marker - 1;
    char *kept = xmalloc(strlen(text) + 1);
    size_t len = 0;
    for (; *text; text++) {
        if (*text != ',' && *text != '$')
            kept[len++] = *text;
        if (len >= marker_len && memcmp(kept + len - marker_len, marker, marker_len) == 0)
            len = 0;
    }
    kept[len - (len && kept[len - 1] == '.')] = 0;
    return kept;
}
