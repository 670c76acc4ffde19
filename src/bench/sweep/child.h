/* Commands of this binary as child processes, which never outlive it. For the main thread only. */
#pragma once
#include "base/json.h"

#include <sys/types.h>

typedef struct {
    pid_t pid;  /* 0 once it has ended */
    int status; /* then, as waitpid gives it */
    char *log;
} child;

/* From here on SIGINT, SIGTERM and SIGHUP only set what interruption() returns: the signal, or 0. */
void catch_interruptions(void);
int interruption(void);
void pause_briefly(void);

/* `words` is an array of strings. Both outputs replace the file `log`. Call child_stop whatever the result.
 */
bool child_start(child *c, const json_t *words, const char *log, kaon_error *err);
bool child_is_running(child *c);
bool child_succeeded(const child *c);
/* Says how it ended, with the last error that it logged. Always false. */
bool child_refuse(const child *c, const char *what, kaon_error *err);
/* The last lines of a log, as a new array of strings. */
json_t *log_tail(const char *log);
/* SIGTERM, then SIGKILL if that does not end it. A zeroed child is fine. */
void child_stop(child *c);
