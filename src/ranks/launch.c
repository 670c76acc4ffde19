/* Ranks that mpirun starts have neither the user's terminal nor their signals. So mpirun starts only a
 * stand-in shell for each, and our own processes take the stand-ins' environments, by which MPI knows a rank.
 */
#include "ranks/launch.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/strings.h"
#include "ranks/mpi_library.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sodium.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { START_SECONDS = 60, STOP_SECONDS = 5 };

#define RANK_VARIABLE "OMPI_COMM_WORLD_RANK"
/* It takes a line from one pipe as its turn to print, and ends when rank 0 closes the other. */
#define STAND_IN "read -r turn <$1 && env -0 && printf '\\0\\n' && exec cat $2"

enum { READ_END, WRITE_END };

/* What lasts only while the ranks start. */
typedef struct {
    int log, answers[2], turns[2];
} start_files;

/* One host needs no remote shell, and only shared memory. The user's own values stay. */
static const char *const one_host_settings[][2] = {
    {"OMPI_MCA_plm", "^rsh,ssh,slurm"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"}, /* containers forbid it */
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
    {"NCCL_SOCKET_IFNAME", "lo"},
};

/* These would change what the stand-ins print, and the ranks' own output does not pass through mpirun. */
static const char *const output_settings[] = {"OMPI_MCA_orte_tag_output", "OMPI_MCA_orte_timestamp_output",
                                              "OMPI_MCA_orte_xml_output"};

static int32_t count_in(const char *text) {
    long count = text ? strtol(text, NULL, 10) : 0;
    return count > 0 && count <= INT32_MAX ? (int32_t)count : 0;
}

bool launcher_find(launcher_place *place) {
    *place = (launcher_place){count_in(getenv(RANK_VARIABLE)), count_in(getenv("OMPI_COMM_WORLD_SIZE"))};
    if (place->n_ranks)
        return true;
    *place = (launcher_place){count_in(getenv("SLURM_PROCID")), count_in(getenv("SLURM_STEP_NUM_TASKS"))};
    return place->n_ranks > 1;
}

/* Within one task of Slurm's, mpirun would spread the ranks over the job's hosts. */
static void set_environment(void) {
    for (char **entry = environ; *entry;) {
        char *name = xsprintf("%.*s", (int)strcspn(*entry, "="), *entry);
        bool is_slurms = (starts_with(name, "SLURM_") || starts_with(name, "PMIX_")) && getenv(name);
        entry = is_slurms && unsetenv(name) == 0 ? environ : entry + 1;
        free(name);
    }
    for (int i = 0; i < COUNT_OF(one_host_settings); i++)
        setenv(one_host_settings[i][0], one_host_settings[i][1], false);
    for (int i = 0; i < COUNT_OF(output_settings); i++)
        setenv(output_settings[i], "0", true);
}

/* Two mpiruns that share a folder can remove it from under each other. Each removes its own. */
static void name_session_folder(void) {
    const char *temporary = getenv("TMPDIR");
    char *folder = xsprintf("%s/kaon-mpirun.%08x%08x", temporary && *temporary ? temporary : "/tmp",
                            randombytes_random(), randombytes_random());
    setenv("OMPI_MCA_orte_top_session_dir", folder, false);
    free(folder);
}

static bool open_files(start_files *f, own_ranks *own, kaon_error *err) {
    struct timeval patience = {.tv_sec = START_SECONDS};
    return ((f->log = memfd_create("mpirun", MFD_CLOEXEC)) >= 0 && pipe2(f->turns, O_CLOEXEC) == 0 &&
            pipe2(own->lifeline, O_CLOEXEC) == 0 &&
            socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, f->answers) == 0 &&
            setsockopt(f->answers[READ_END], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0) ||
           refuse_as(err, KAON_FAILED, "", "cannot start mpirun: %s", strerror(errno));
}

static void close_file(int *file) {
    if (*file >= 0)
        close(*file);
    *file = -1;
}

static void close_files(start_files *f) {
    close_file(&f->log);
    for (int end = READ_END; end <= WRITE_END; end++) {
        close_file(&f->answers[end]);
        close_file(&f->turns[end]);
    }
}

/* A session of its own keeps Ctrl-C from it. */
static bool spawn_mpirun(own_ranks *own, start_files *f, int32_t n_ranks, kaon_error *err) {
    char count[16], turns[48], lifeline[48];
    snprintf(count, sizeof count, "%d", n_ranks);
    snprintf(turns, sizeof turns, "/proc/%d/fd/%d", getpid(), f->turns[READ_END]);
    snprintf(lifeline, sizeof lifeline, "/proc/%d/fd/%d", getpid(), own->lifeline[READ_END]);
    char *argv[] = {"mpirun",
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "--bind-to",
                    "none",
                    "-n",
                    count,
                    "/bin/sh",
                    "-c",
                    STAND_IN,
                    "kaon-stand-in",
                    turns,
                    lifeline,
                    NULL};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, f->answers[WRITE_END], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, f->log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    int cause = posix_spawnp(&own->mpirun, argv[0], &files, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close_file(&f->answers[WRITE_END]);
    return !cause || refuse_as(err, KAON_FAILED, "", "several ranks need mpirun (%s): " HOW_TO_GET_MPI,
                               strerror(cause));
}

/* mpirun frames its messages with lines of dashes. */
static bool refuse_with_log(int log, const char *what, kaon_error *err) {
    char text[sizeof err->message] = "", *rest;
    buffer said = {0};
    if (pread(log, text, sizeof text - 1, 0) > 0)
        for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
            if (!starts_with(line, "---"))
                buffer_printf(&said, " %s", line);
    error_set(err, KAON_FAILED, "", "%s:%s", what, said.len ? said.data : " no answer");
    buffer_free(&said);
    return false;
}

/* Each variable ends with a NUL, and one more follows the last. Open MPI 5 passes on only whole lines. */
static bool is_complete(const buffer *variables) {
    static const char end[] = {0, 0, '\n'};
    return variables->len >= sizeof end &&
           memcmp(variables->data + variables->len - sizeof end, end, sizeof end) == 0;
}

/* Of whichever stand-in takes the turn. */
static bool read_environment(buffer *variables, const start_files *f) {
    if (write(f->turns[WRITE_END], "\n", 1) != 1)
        return false;
    buffer_truncate(variables, 0);
    while (!is_complete(variables)) {
        char text[4096];
        ssize_t got = read(f->answers[READ_END], text, sizeof text);
        if (got > 0)
            buffer_append(variables, text, (size_t)got);
        else if (got == 0 || errno != EINTR)
            return false;
    }
    return true;
}

/* -1 if they name none. */
static int32_t rank_in(const buffer *variables) {
    for (const char *entry = variables->data; *entry; entry += strlen(entry) + 1)
        if (starts_with(entry, RANK_VARIABLE "="))
            return count_in(entry + strlen(RANK_VARIABLE "="));
    return -1;
}

static void take_environment(buffer *variables) {
    for (char *name = variables->data, *next; name && *name; name = next) {
        next = name + strlen(name) + 1;
        char *value = name;
        strsep(&value, "=");
        if (value)
            setenv(name, value, true);
    }
}

/* The kernel ends a follower with rank 0, however that ends. */
static bool fork_follower(own_ranks *own, int32_t rank, kaon_error *err) {
    pid_t parent = getpid(), pid = fork();
    if (pid < 0)
        return refuse_as(err, KAON_FAILED, "", "cannot start rank %d: %s", rank, strerror(errno));
    own->followers[rank] = pid;
    if (pid > 0)
        return true;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXIT_FAILURE);
    close_file(&own->lifeline[WRITE_END]);
    *own = (own_ranks){.leader = parent, .lifeline = {-1, -1}};
    return true;
}

/* Each process leaves with the variables of its own rank. */
static bool hand_out_ranks(own_ranks *own, buffer *kept, const start_files *f, int32_t n_ranks,
                           kaon_error *err) {
    buffer variables = {0};
    bool ok = true;
    for (int32_t i = 0; ok && i < n_ranks && !own->leader; i++) {
        int32_t rank = read_environment(&variables, f) ? rank_in(&variables) : -1;
        ok = rank < 0 || rank >= n_ranks ? refuse_with_log(f->log, "mpirun did not start the ranks", err)
                                         : rank == 0 || fork_follower(own, rank, err);
        if (ok && (rank == 0 || own->leader)) {
            buffer_truncate(kept, 0);
            buffer_append(kept, variables.data, variables.len);
        }
    }
    buffer_free(&variables);
    return ok;
}

/* A rank that cannot start MPI tells only mpirun why, and exits within the call. So another process waits for
 * mpirun's end, and passes on what it said. */
static void fork_reporter(own_ranks *own, const start_files *f) {
    pid_t pid = fork();
    own->reporter = pid > 0 ? pid : 0;
    if (pid != 0)
        return;
    close_file(&own->lifeline[WRITE_END]);
    for (char unused; read(f->answers[READ_END], &unused, 1) > 0;)
        continue;
    kaon_error err;
    if (lseek(f->log, 0, SEEK_END) > 0 &&
        !refuse_with_log(f->log,
                         "the ranks ended while Open MPI was starting; unless you stopped them, check any "
                         "OMPI_MCA_* variables",
                         &err))
        log_error("%s", err.message);
    _exit(EXIT_SUCCESS);
}

bool own_ranks_start(own_ranks *own, int32_t *rank, int32_t n_ranks, kaon_error *err) {
    /* If it was inherited as ignored, exit statuses would be lost. */
    signal(SIGCHLD, SIG_DFL);
    set_environment();
    name_session_folder();
    *own = (own_ranks){.lifeline = {-1, -1}};
    start_files f = {-1, {-1, -1}, {-1, -1}};
    buffer variables = {0};
    bool ok = open_files(&f, own, err) && spawn_mpirun(own, &f, n_ranks, err) &&
              hand_out_ranks(own, &variables, &f, n_ranks, err);
    if (ok && !own->leader)
        fork_reporter(own, &f);
    close_files(&f);
    if (ok)
        take_environment(&variables);
    else
        own_ranks_stop(own, true);
    buffer_free(&variables);
    *rank = count_in(getenv(RANK_VARIABLE));
    return ok;
}

static bool has_ended(pid_t *pid, kaon_error *how) {
    int status = 0;
    if (!*pid || waitpid(*pid, &status, WNOHANG) == 0)
        return false;
    *pid = 0;
    if (WIFSIGNALED(status))
        error_set(how, KAON_FAILED, "", "was ended by signal %d (%s)", WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
    else
        error_set(how, KAON_FAILED, "", "exited with status %d", WEXITSTATUS(status));
    return true;
}

bool own_ranks_are_running(own_ranks *own, kaon_error *err) {
    kaon_error how;
    for (int32_t rank = 1; rank < MOST_RANKS; rank++)
        if (has_ended(&own->followers[rank], &how))
            return refuse_as(err, KAON_FAILED, "", "rank %d %s", rank, how.message);
    return !has_ended(&own->mpirun, &how) || refuse_as(err, KAON_FAILED, "", "mpirun %s", how.message);
}

static void await(pid_t *pid, double kill_at) {
    for (kaon_error unused; *pid && !has_ended(pid, &unused); clock_sleep(1e-3))
        if (clock_seconds() >= kill_at)
            kill(*pid, SIGKILL);
}

void own_ranks_dismiss_reporter(own_ranks *own) {
    await(&own->reporter, 0);
}

void own_ranks_stop(own_ranks *own, bool by_force) {
    double kill_at = clock_seconds() + (by_force ? 0 : STOP_SECONDS);
    for (int32_t rank = 1; rank < MOST_RANKS; rank++)
        await(&own->followers[rank], kill_at);
    /* Left to end by itself, mpirun removes the ranks' temporary files. */
    close_file(&own->lifeline[WRITE_END]);
    await(&own->mpirun, clock_seconds() + STOP_SECONDS);
    await(&own->reporter, clock_seconds() + STOP_SECONDS);
}
