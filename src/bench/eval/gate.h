/* The accuracy gate: from a server's address to a verdict and its files. */
#pragma once
#include "bench/eval/gsm8k.h"

typedef struct {
    client_options server;
    gsm8k_exam exam;               /* the gate fills in the problems, and any model or limit that is unset */
    const char *data, *shots_data; /* NULL for GSM8K's own */
    const char *data_url;          /* a mirror of those, or NULL */
    const char *output, *records;  /* files to write, or NULL */
    int32_t limit, max_context;    /* 0 for all the questions, and for the server's context */
    double threshold;
} gate_options;

/* Prints the scores. False if a score is below the threshold, or if there is none that ought to be. */
bool gate_run(const gate_options *options, kaon_error *err);
