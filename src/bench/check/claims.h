/* The numbers that a sentence states about a recipe. */
#pragma once
#include "base/error.h"

typedef enum {
    CLAIM_DRAFTS,
    CLAIM_ACCEPTANCE_LENGTH,
    CLAIM_ACCEPTANCE_RATE,
    CLAIM_DRAM_UTILIZATION,
    CLAIM_DRAM_PER_RANK,
    CLAIM_TP,
    CLAIM_EP,
    CLAIM_PP,
    CLAIM_CONCURRENCY,
    CLAIM_GPU_UTILIZATION,
    CLAIM_BATCHED_TOKENS,
    CLAIM_SEQUENCES,
    N_CLAIM_KINDS
} claim_kind;

typedef struct {
    claim_kind kind;
    double value;
    int decimals;
    int source; /* the caller's number for its text */
} claim;

typedef struct claim_reader claim_reader;

typedef struct {
    claim *items; /* to be freed */
    int n;
} claim_list;

claim_reader *claim_reader_open(void);
void claim_reader_close(claim_reader *reader);
/* Appends what the text says of the present, leaving out what it says was replaced, dropped or compared. */
void claims_read(claim_list *out, const claim_reader *reader, const char *text, int source);
const char *claim_kind_name(claim_kind kind);
