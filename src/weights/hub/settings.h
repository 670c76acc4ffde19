/* Hugging Face's environment variables, read as huggingface_hub reads them. */
#pragma once
#include "base/error.h"

typedef struct {
    char *cache;    /* the folder that holds models--OWNER--NAME */
    char *endpoint; /* without a trailing slash */
    char *token;    /* NULL if there is none */
    bool offline;
    bool progress_bar;
    long query_timeout_s; /* for a whole answer of the API */
    long stall_timeout_s; /* for a download that brings nothing */
} hub_settings;

/* The settings must be freed whether or not this succeeds. */
bool hub_settings_read(hub_settings *settings, kaon_error *err);
void hub_settings_free(hub_settings *settings);
/* XDG_CACHE_HOME, or else ~/.cache. To be freed. */
char *user_cache_folder(void);
/* NULL if the variable is unset or empty. */
const char *environment_value(const char *name);
