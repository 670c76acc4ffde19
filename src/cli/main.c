#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/help.h"
#include "cli/ranks.h"
#include "ranks/world.h"

#include <stdio.h>
#include <string.h>
#include <sysexits.h>

enum { EXIT_USAGE = 2 };

static const command *const commands[] = {
    &serve_command,         &run_command,          &download_command,         &plan_command,
    &bench_step_command,    &bench_load_command,   &bench_acceptance_command, &bench_agentx_command,
    &recipe_expand_command, &recipe_check_command, &report_command,           &eval_gsm8k_command,
    &bench_sweep_command,
};

/* How many arguments the name takes up, or 0 if they do not spell it. */
static int match_name(const char *name, int argc, char **argv) {
    int n = 0;
    for (int len = next_word(&name, 0, " "); len; len = next_word(&name, len, " "), n++)
        if (n == argc || strncmp(argv[n], name, len) != 0 || argv[n][len])
            return 0;
    return n;
}

static bool asks_for_help(int argc, char **argv) {
    for (int i = 0; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return true;
    return false;
}

static bool run_and_report(const command *c, kaon_options *engine, const void *settings, kaon_error *err) {
    if (c->follow && !(c->stays_alone && c->stays_alone(settings)))
        return run_on_ranks(c, engine, settings, err);
    bool ok = c->run(engine, settings, err);
    if (!ok)
        log_error("%s", err->message);
    return ok;
}

static int parse_and_run(const command *c, int argc, char **argv) {
    kaon_options engine;
    kaon_options_init(&engine);
    void *settings = c->initial ? xmemdup(c->initial, c->settings_size) : xcalloc(1, c->settings_size + 1);
    /* The engine's table comes first, so that MODEL is the first operand. */
    option_target targets[2];
    int n_targets = 0;
    if (c->takes_engine_options)
        targets[n_targets++] = (option_target){&engine_options, &engine};
    if (c->options.n_rows)
        targets[n_targets++] = (option_target){&c->options, settings};

    kaon_error err;
    int status = EXIT_SUCCESS;
    if (c->follow)
        world_quieten_follower();
    if (!options_parse(targets, n_targets, argc, argv, &err)) {
        log_error("%s", err.message);
        log_info("see `kaon %s --help`", c->name);
        status = EXIT_USAGE;
    } else if (!run_and_report(c, &engine, settings, &err)) {
        status = err.status == KAON_UNAVAILABLE ? EX_UNAVAILABLE : EXIT_FAILURE;
    }
    options_free(targets, n_targets);
    free(settings);
    return status;
}

static int refuse_command(int argc, char **argv) {
    buffer names = {0};
    for (int i = 0; i < COUNT_OF(commands); i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", commands[i]->name);
    bool two_words = argc > 1 && argv[1][0] != '-';
    log_error("\"%s%s%s\" is not a command; the commands are %s", argv[0], two_words ? " " : "",
              two_words ? argv[1] : "", names.data);
    buffer_free(&names);
    return EXIT_USAGE;
}

static int dispatch(int argc, char **argv) {
    int help_words = match_name("help", argc, argv);
    argc -= help_words;
    argv += help_words;
    bool help = help_words || asks_for_help(argc, argv);
    for (int i = 0; i < COUNT_OF(commands); i++) {
        int n_words = match_name(commands[i]->name, argc, argv);
        if (n_words && !help)
            return parse_and_run(commands[i], argc - n_words, argv + n_words);
        if (n_words) {
            help_print_command(commands[i]);
            return EXIT_SUCCESS;
        }
    }
    if (match_name("--version", argc, argv))
        printf("kaon %s\n", KAON_VERSION);
    else if (match_name("--reference", argc, argv))
        help_print_page(commands, COUNT_OF(commands), &markdown_format);
    else if (match_name("--manual", argc, argv))
        help_print_page(commands, COUNT_OF(commands), &man_format);
    else if (help || !argc)
        help_print_commands(commands, COUNT_OF(commands));
    else
        return refuse_command(argc, argv);
    return help || argc ? EXIT_SUCCESS : EXIT_USAGE;
}

int main(int argc, char **argv) {
    int status = dispatch(argc - 1, argv + 1);
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        log_error("cannot write to standard output");
        return EXIT_FAILURE;
    }
    return status;
}
