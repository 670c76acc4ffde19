#include "base/cores.h"

#include "base/file.h"
#include "base/numbers.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The numbers that start a small system file; one that is absent reads as 0. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[PATH_MAX], line[128] = "", *rest;
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

/* Two threads of one core share its arithmetic, so a core counts once, under its first thread's number. */
static int allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int id = 0; id < CPU_SETSIZE; id++) {
        if (!CPU_ISSET(id, &allowed))
            continue;
        char folder[64];
        long siblings[2];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", id);
        read_numbers(folder, "thread_siblings_list", siblings);
        CPU_SET(folder_exists(folder) ? siblings[0] : id, &cores);
    }
    return CPU_COUNT(&cores);
}

static int cores_in_quota(long quota, long period) {
    return quota > 0 && period > 0 ? (int)max_i64(1, min_i64(quota / period, INT_MAX)) : INT_MAX;
}

/* The tightest quota of this process's control group and those above it. */
static int quota_cores(void) {
    static const char root[] = "/sys/fs/cgroup";
    long quota[2], period[2];
    read_numbers(root, "cpu/cpu.cfs_quota_us", quota);
    read_numbers(root, "cpu/cpu.cfs_period_us", period);
    int cores = cores_in_quota(quota[0], period[0]);

    buffer groups = {0};
    kaon_error ignored;
    const char *own =
        file_read(&groups, "/proc/self/cgroup", &ignored) && groups.len ? strstr(groups.data, "0::/") : NULL;
    const char *path = own ? own + strlen("0::") : "";
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%.*s", root, (int)strcspn(path, "\n"), path);
    buffer_free(&groups);
    for (char *end = folder + strlen(folder); end >= folder + strlen(root); end = strrchr(folder, '/')) {
        *end = '\0';
        read_numbers(folder, "cpu.max", quota);
        cores = min_int(cores, cores_in_quota(quota[0], quota[1]));
    }
    return cores;
}

int usable_cores(void) {
    return max_int(1, min_int(allowed_cores(), quota_cores()));
}
