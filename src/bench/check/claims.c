#include "bench/check/claims.h"

#include "base/memory.h"

#include <assert.h>
#include <ctype.h>
#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Not within a key, a path or a longer word. */
#define WORD "(?<![\\w.-])"
/* What may stand between a name and its number, including what is left of a number that was blanked. */
#define GAP "(?:[\\s:=,\\[(`*\"'~\\]]|\\b(?:of|is|to|at|from|with|and|list|now|the|about)\\b)*+"
#define END "(?![\\w%]|\\.\\d)"
#define DECIMAL "(\\d\\.\\d+)" END
#define SHARE "(0?\\.\\d+|1\\.0+|\\d+(?:\\.\\d+)?%)" END
#define WHOLE "(\\d+(?:,\\d{3})*)" END
#define COUNT "(\\d{1,2}|one|two|three|four|five|six|seven|eight)"
#define DASH "(?:-|\xe2\x80\x93|\\.\\.)"
#define NO_UNIT "(?!\\s?(?:[GMT]i?B|GPUs?|nodes?|ranks?|seconds?|tokens?|requests?|times|draft)\\b|-[abd-z])"
#define CLIENTS "\\d+" END NO_UNIT
#define CLIENT_LIST CLIENTS "(?:(?:,? (?:and|or|to|through) |, ?|/|" DASH ")" CLIENTS ")*+"
#define CLAUSE_END "(?=[;:)]|\\.(?:\\s|$)|, (?!and \\d)[a-z]|\\b(?:while|but|and (?:add|keep|use|set))|$)"

/* Each pattern captures a number, or a list of them. */
static const struct {
    const char *name, *pattern;
} kinds[N_CLAIM_KINDS] = {
    [CLAIM_DRAFTS] = {"k",
                      WORD "(?|(?:MTP|DSpark)(?:[ -]?|\\slevel\\s)(\\d)" END "(?!-[a-z])|k ?= ?(\\d+)" END
                           "|" COUNT "[ -](?:draft|speculative) tokens?\\b|" COUNT "-token (?:MTP|draft)"
                           "|(?:--)?(?:num[-_]speculative[-_]tokens|draft length)" GAP WHOLE ")"},
    [CLAIM_ACCEPTANCE_LENGTH] =
        {"acceptance length",
         "(?|(?<!real |actual )(?:accept(?:ance)?[ _-]len(?:gth)?|\\bAL\\b|\\bgolden)" GAP DECIMAL
         "|(?:forced|synthetic) acceptance" GAP "([1-9]\\.\\d+)" END "|" WORD DECIMAL
         " (?:acceptance length|AL\\b))"},
    [CLAIM_ACCEPTANCE_RATE] = {"acceptance rate",
                               "(?<!real |actual )acceptance[ _-]rate(?: \\([^=;]{1,24}=)?" GAP SHARE},
    [CLAIM_DRAM_UTILIZATION] = {"dram-utilization",
                                "(?|dram[ _-]util(?:i[sz]ation)?" GAP SHARE "|" WORD SHARE " dram[ _-]util"
                                "|(?<![\\w-]|memory |GPU |hardware |cache |KV |HBM |SM )utili[sz]ation" GAP
                                "(0\\.\\d+)" END ")"},
    [CLAIM_DRAM_PER_RANK] = {"GB of DRAM per rank", WORD
                             "(\\d+(?:\\.\\d+)?) ?Gi?B(?: of (?:host )?(?:DRAM|memory))?(?: per[ -]|/)rank"},
    [CLAIM_TP] = {"TP", WORD "(?|(?:TP|[DT]EP)[ =]?(\\d+)(?:[PD]\\b|(?=x|EP)|" END
                             ")|(?:--)?tensor[ -]parallel(?:ism|[ -]size)" GAP WHOLE ")"},
    [CLAIM_EP] = {"EP", WORD "EP[ =]?(\\d+)" END},
    [CLAIM_PP] = {"PP", WORD "PP[ =]?(\\d+)" END},
    [CLAIM_CONCURRENCY] = {"concurrency",
                           WORD "(?|(?<!x |twice |the )conc(?:urrency|urrencies)?(?:-list)?\\b-?" GAP
                                "(" CLIENT_LIST ")|(?<=the )concurrency(?: list|-)" GAP "(" CLIENT_LIST
                                ")|(" CLIENT_LIST ")(*SKIP) clients\\b|c(\\d+(?:" DASH "c\\d+)?)" END ")"},
    [CLAIM_GPU_UTILIZATION] = {"--gpu-memory-utilization", "gpu[ _-]memory[ _-]utili[sz]ation" GAP SHARE},
    [CLAIM_BATCHED_TOKENS] = {"--max-num-batched-tokens", "max[_-]num[_-]batched[_-]tokens" GAP WHOLE},
    [CLAIM_SEQUENCES] = {"--max-num-seqs", "max[_-]num[_-]seqs" GAP WHOLE "(?! ?(?:[x*]|times))"},
};

/* Stretches whose numbers are of the past, or of another recipe. */
static const char elsewhere_pattern[] =
    "\\bfrom\\b[^;]{1,80}?\\bto\\b|\\breplac\\w+[^;]{1,160}?\\bwith\\b|\\d[\\d.]* ?(?:->|=>|\xe2\x86\x92)"
    "|\\b(?:replac\\w+|drop(?:s|ped|ping)?|remov\\w+|instead of|rather "
    "than|previous(?:ly)?|formerly|old|was|not"
    "|no longer|than|unlike|vs|versus|compar\\w+|(?:up|down) from)\\b[^;]{0,200}?" CLAUSE_END;

struct claim_reader {
    pcre2_code *kinds[N_CLAIM_KINDS], *elsewhere;
};

const char *claim_kind_name(claim_kind kind) {
    return kinds[kind].name;
}

static pcre2_code *compile(const char *pattern) {
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_CASELESS, &problem, &offset, NULL);
    assert(code);
    return code;
}

claim_reader *claim_reader_open(void) {
    claim_reader *reader = xcalloc(1, sizeof *reader);
    for (claim_kind kind = 0; kind < N_CLAIM_KINDS; kind++)
        reader->kinds[kind] = compile(kinds[kind].pattern);
    reader->elsewhere = compile(elsewhere_pattern);
    return reader;
}

void claim_reader_close(claim_reader *reader) {
    for (claim_kind kind = 0; kind < N_CLAIM_KINDS; kind++)
        pcre2_code_free(reader->kinds[kind]);
    pcre2_code_free(reader->elsewhere);
    free(reader);
}

static void append_claim(claim_list *out, claim c) {
    if ((out->n & (out->n - 1)) == 0)
        out->items = xrealloc(out->items, (2 * (size_t)out->n + 1) * sizeof *out->items);
    out->items[out->n++] = c;
}

/* Commas part the items of a list, and elsewhere thousands. */
static const char *read_number(const char *at, const char *end, claim *c) {
    bool in_fraction = false;
    for (; at < end; at++) {
        if (isdigit((unsigned char)*at)) {
            c->value = c->value * 10 + (*at - '0');
            c->decimals += in_fraction;
        } else if (*at == '.' && c->kind != CLAIM_CONCURRENCY) {
            in_fraction = true;
        } else if (*at != ',' || c->kind == CLAIM_CONCURRENCY) {
            break;
        }
    }
    c->decimals += at < end && *at == '%' ? 2 : 0;
    c->value /= pow(10, c->decimals);
    return at;
}

static void read_numbers(claim_list *out, const char *at, const char *end, claim blank) {
    static const char *const words[] = {"one", "two", "three", "four", "five", "six", "seven", "eight"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (strncasecmp(at, words[i], strlen(words[i])) == 0)
            append_claim(out, (claim){blank.kind, (double)i + 1, 0, blank.source});
    while (at < end) {
        claim c = blank;
        if (!isdigit((unsigned char)*at) && (*at != '.' || c.kind == CLAIM_CONCURRENCY)) {
            at++;
            continue;
        }
        at = read_number(at, end, &c);
        append_claim(out, c);
    }
}

static bool find(const pcre2_code *code, const char *text, size_t len, size_t from, pcre2_match_data *match) {
    return pcre2_match(code, (PCRE2_SPTR)text, len, from, 0, match, NULL) > 0;
}

/* Words stay, so that "AL from 2.54 to 2.51" still leads from the name to the new number. */
static void blank_numbers(char *at, const char *end) {
    for (; at < end; at++)
        if (isdigit((unsigned char)*at) || strchr(".%/>", *at) || *at & 0x80 ||
            (*at == '-' && !isalpha((unsigned char)at[1])))
            *at = ' ';
}

void claims_read(claim_list *out, const claim_reader *reader, const char *text, int source) {
    char *present = xstrdup(text);
    size_t len = strlen(text);
    pcre2_match_data *match = pcre2_match_data_create(2, NULL);
    const PCRE2_SIZE *span = pcre2_get_ovector_pointer(match);
    for (size_t from = 0; find(reader->elsewhere, text, len, from, match); from = span[1])
        blank_numbers(present + span[0], present + span[1]);
    for (claim_kind kind = 0; kind < N_CLAIM_KINDS; kind++)
        for (size_t from = 0; find(reader->kinds[kind], present, len, from, match); from = span[1])
            read_numbers(out, present + span[2], present + span[3], (claim){kind, .source = source});
    pcre2_match_data_free(match);
    free(present);
}
