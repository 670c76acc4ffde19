#include "bench/report/page.h"

#include "base/memory.h"
#include "bench/report/escape.h"

#include <math.h>
#include <string.h>

void page_write_badge(buffer *out, const char *tone, const char *text) {
    if (*text)
        put_markup(out, "<span class=\"badge %s\">%s</span> ", tone, text);
}

static double percent_of_bar(double share) {
    return 100 * fmax(0, fmin(share, 1));
}

void page_write_bar(buffer *out, double share, double tick, phrase figure) {
    put_markup(out, "<td>");
    if (!isnan(share)) {
        put_markup(out, "<span class=\"bar\"><i style=\"width:%.1f%%\"></i>", percent_of_bar(share));
        if (!isnan(tick))
            put_markup(out, "<b style=\"left:%.1f%%\"></b>", percent_of_bar(tick));
        put_markup(out, "</span>");
    }
    put_markup(out, "<span class=\"share\">%s</span></td>", figure.text);
}

static const char *page_title(const report *r) {
    for (int32_t i = 1; i < r->n_scenarios; i++)
        if (strcmp(r->scenarios[i].model, r->scenarios[0].model) != 0)
            return "Several models";
    return r->n_scenarios && *r->scenarios[0].model ? r->scenarios[0].model : r->runs[0].label;
}

static void put_head(buffer *out, const report *r) {
    put_markup(out,
               "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
               "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
               "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
               "'unsafe-inline'\">\n<title>%s · Kaon benchmark report</title>\n<style>\n",
               page_title(r));
    buffer_puts(out, page_style);
    put_markup(out, "</style>\n</head>\n<body>\n<header>\n<p class=\"brand\">Kaon benchmark report</p>\n");
    put_markup(out, "<h1>%s</h1>\n<p class=\"muted\">%s ", page_title(r), r->n_runs > 1 ? "Runs" : "Run");
    for (int32_t i = 0; i < r->n_runs; i++)
        put_markup(out, "%s<b>%s</b>", i ? ", " : "", r->runs[i].label);
    put_markup(out, "</p>\n</header>\n");
}

static void put_eval(buffer *out, const char *what, const result_eval *e) {
    put_markup(out, "<tr><td class=\"words\">%s</td><td class=\"words\">", what);
    const char *tone = e->verdict == VERDICT_PASSED ? "good" : e->verdict == VERDICT_FAILED ? "bad" : "plain";
    page_write_badge(out, tone, verdict_text(e->verdict));
    put_markup(out, "</td>");
    if (e->verdict == VERDICT_NOT_APPLICABLE) {
        put_markup(
            out, "<td class=\"words muted\" colspan=\"4\">Random weights have no accuracy to measure.</td>");
    } else {
        page_write_bar(out, e->em_strict, e->threshold, score_text(e->em_strict));
        page_write_bar(out, e->em_flexible, e->threshold, score_text(e->em_flexible));
        put_markup(out, "<td>%s</td><td>%s</td>", score_text(e->threshold).text, questions_text(e).text);
    }
    put_markup(out, "</tr>\n");
}

static void put_accuracy(buffer *out, const report *r) {
    put_markup(out, "<section id=\"accuracy\">\n<h2>Accuracy gate <small>both scores must reach the threshold"
                    "</small></h2>\n<div class=\"scroll\"><table>\n<thead><tr><th class=\"words\">Point</th>"
                    "<th class=\"words\">Verdict</th><th>Strict</th><th>Flexible</th><th>Threshold</th>"
                    "<th>Questions</th></tr></thead>\n<tbody>\n");
    for (const report_run *run = r->runs; run < r->runs + r->n_runs; run++) {
        if (!run->results.n_evals)
            put_markup(out,
                       "<tr><td class=\"words\">%s</td><td class=\"words\" colspan=\"5\">"
                       "<span class=\"badge plain\">not run</span></td></tr>\n",
                       run->label);
        for (int32_t i = 0; i < run->results.n_evals; i++) {
            char *what = describe_result(r, run, &run->results.evals[i].id);
            put_eval(out, what, &run->results.evals[i]);
            free(what);
        }
    }
    put_markup(out, "</tbody></table></div>\n</section>\n");
}

static void put_problem(buffer *out, const char *kind, char *what, const char *cause) {
    put_markup(out, "<li>");
    page_write_badge(out, "bad", kind);
    put_markup(out, "<b>%s</b><p>%s</p></li>\n", what, cause);
    free(what);
}

static void put_problems(buffer *out, const report *r) {
    buffer items = {0};
    for (const report_run *run = r->runs; run < r->runs + r->n_runs; run++) {
        const result_run *all = &run->results;
        for (int32_t i = 0; i < all->n_failures; i++)
            put_problem(&items, "failed", describe_result(r, run, &all->failures[i].id),
                        all->failures[i].error);
        for (int32_t i = 0; i < all->n_points; i++)
            if (all->points[i].invalid_reason)
                put_problem(&items, "invalid", describe_result(r, run, &all->points[i].id),
                            all->points[i].invalid_reason);
    }
    if (items.len)
        buffer_printf(
            out, "<section id=\"problems\">\n<h2>Failed and invalid points</h2>\n<ul>\n%s</ul>\n</section>\n",
            items.data);
    buffer_free(&items);
}

static void put_waivers(buffer *out, const report *r) {
    if (!r->n_waivers)
        return;
    put_markup(out, "<section id=\"waivers\">\n<h2>Waivers <small>review items that a recipe sets "
                    "aside</small></h2>\n<ul>\n");
    for (const report_waiver *w = r->waivers; w < r->waivers + r->n_waivers; w++) {
        put_markup(out, "<li>");
        page_write_badge(out, "warn", w->item);
        put_markup(out, "<b>%s%s%s</b><p>%s</p></li>\n", r->n_runs > 1 ? w->run->label : "",
                   r->n_runs > 1 ? ": " : "", w->recipe, w->reason);
    }
    put_markup(out, "</ul>\n</section>\n");
}

void report_write_page(buffer *out, const report *r) {
    put_head(out, r);
    put_markup(out, "<main>\n");
    page_write_summary(out, r);
    for (int32_t i = 0; i < r->n_scenarios; i++)
        page_write_scenario(out, &r->scenarios[i]);
    put_accuracy(out, r);
    put_problems(out, r);
    put_waivers(out, r);
    put_markup(out,
               "</main>\n<footer>\n<p><b>Coverage</b> is InferenceX's rule: a curve passes with %d or more "
               "points on its "
               "Pareto front of throughput against latency, and none invalid. The <b>floor</b> is the least "
               "time that "
               "the device's measured ceilings allow for the same work. The <b>best possible</b> hit rate is "
               "that of "
               "a cache that never evicts.</p>\n<p>Written by Kaon %s.</p>\n</footer>\n</body>\n</html>\n",
               COVERAGE_MIN_POINTS, KAON_VERSION);
}
