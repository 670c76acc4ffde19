#include "window_rig.h"

#include "cut_steps.h"
#include "host_twin.h"
#include "key_lists.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_ROWS = 5, MOST_CHOSEN = 512 };

/* A step as the host has it, and as the ops are given it. */
typedef struct {
    const batch *b;
    const row_stretch *stretches;
    batch given;
    const row_stretch *given_stretches;
} placed_step;

static bool runs_on_gpu(const window_rig *r) {
    return r->d != r->host;
}

static void *placed(const window_rig *r, const void *on_host, int64_t bytes) {
    return runs_on_gpu(r) && on_host ? to_device(r->d, on_host, bytes) : (void *)on_host;
}

static placed_step place_step(window_rig *r, const batch *b, const row_stretch *stretches) {
    placed_step step = {b, stretches, *b, placed(r, stretches, b->n_seqs * (int64_t)sizeof *stretches)};
    if (!runs_on_gpu(r))
        return step;
    int64_t bytes = b->n_pages * b->page_bytes;
    r->gpu_pool = r->gpu_pool ? r->gpu_pool : poisoned_pool(r->d, bytes);
    r->d->ops->copy(r->d, r->gpu_pool, b->pool, bytes);
    step.given = batch_on(r->d, b, 0, r->gpu_pool);
    return step;
}

static void write_window(const window_rig *r, const placed_step *step) {
    const batch *b = step->b;
    poison_scratch(r->d);
    r->d->ops->write_window(r->d, &(column_run){r->keys, KEY_COLUMN, r->layer.width}, step->given_stretches,
                            &r->layer, &step->given);
    if (runs_on_gpu(r))
        from_device(r->d, b->pool, r->gpu_pool, b->n_pages * b->page_bytes);
}

static selection place_lists(const window_rig *r, int32_t n_rows) {
    const selection *s = &r->chosen;
    int64_t word = sizeof(int32_t), n_lists = s->source_rows ? s->source_rows[n_rows - 1] + 1 : n_rows;
    return (selection){s->top_k, placed(r, s->counts, n_lists * word),
                       placed(r, s->keys, n_lists * s->top_k * word),
                       placed(r, s->source_rows, n_rows * word)};
}

/* Pooled rows lie in the padding's pages, which nothing else uses. Lists have any length and order. */
static int32_t choose_rows(int32_t *chosen, int32_t top_k, int32_t text, int32_t position) {
    uint64_t seed = mix64((uint64_t)text * TEXT_LENGTH + (uint64_t)position);
    int32_t count = text == PADDING ? 0 : min_int(top_k, (int32_t)(seed % (uint64_t)(top_k * 3 / 2 + 1)));
    for (int32_t i = 0; i < count; i++)
        chosen[i] = (int32_t)(mix64(seed + (uint64_t)i) % N_POOLED_ROWS);
    return count;
}

static int32_t place_of(const batch *b, int32_t index) {
    return b->words[index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS;
}

/* Writes the pooled rows, or poisons them again. */
static void set_pooled_rows(const window_rig *r, const batch *b, bool are_present) {
    int32_t width = r->layer.width, bytes = packed_row_bytes(r->pooled.packing, width);
    for (int32_t i = 0; r->layer.pooled && i < N_POOLED_ROWS; i++) {
        char *row = b->pool + b->words[i / PAGE_TOKENS] * b->page_bytes + r->pooled.page_offset;
        row += i % PAGE_TOKENS * bytes;
        if (are_present)
            pack_row(row, r->reference.pooled + i * width, r->pooled.packing, width);
        else
            memset(row, 0xff, (size_t)bytes);
    }
}

static void fill_lists(window_rig *r, const batch *b, const int32_t *texts) {
    for (int32_t row = 0; r->layer.pooled && row < b->n_rows; row++) {
        int32_t *list = r->chosen.keys + row * r->chosen.top_k;
        r->chosen.counts[row] = choose_rows(list, r->chosen.top_k, texts[row], b->positions[row]);
        for (int32_t i = 0; i < r->chosen.counts[row]; i++)
            list[i] = place_of(b, list[i]);
    }
}

/* On the CPU, a row that sees its whole window must always get the same bits. Any other is judged on its own.
 */
static void judge_one_row(window_rig *r, const window_layer *layer, const step_seq *seq, bool is_cut,
                          window_view view, const float *got) {
    int32_t chosen[MOST_CHOSEN], reach = max_int(0, view.position + 1 - layer->window);
    bool is_zero[TEXT_LENGTH] = {0}, sees_zeros = false;
    view.first = layer->sees_block ? max_int(0, seq->position - layer->window)
                                   : max_int(reach, is_cut ? seq->position : 0);
    view.end = layer->sees_block ? seq->position + seq->n_rows : view.position + 1;
    for (int32_t p = view.first; p < seq->position; p++)
        sees_zeros |= is_zero[p] = r->is_zero[seq->slot][p];
    view.is_zero = is_zero;
    view.chosen = chosen;
    view.n_chosen = layer->pooled ? choose_rows(chosen, r->chosen.top_k, view.text, view.position) : 0;
    r->n_cut_rows += view.first > reach;
    r->n_rows_after_zeros += sees_zeros;
    r->n_block_rows += layer->sees_block;
    bool is_usual = !runs_on_gpu(r) && !layer->sees_block && view.first == reach && !sees_zeros;
    if (!is_usual || note_result(&r->results, view.text, view.position, got, r->out->width * sizeof *got))
        judge_window_row(&r->reference, &view, got);
}

static void judge_groups(const window_rig *r, const float *plain, int32_t n_rows) {
    int32_t count = n_rows * r->out->width;
    float *got = read_back(r->d, r->out, FEED_FP8_GROUP, n_rows),
          *want = malloc((size_t)count * sizeof *want);
    round_through_packing(want, plain, PACKED_FP8, count);
    for (int32_t i = 0; i < count; i++)
        if (isnan(want[i]) ? !isnan(got[i]) : got[i] != want[i])
            fail_msg("row %d feeds %g for %g, not %g", i / r->out->width, got[i], plain[i], want[i]);
    free(got);
    free(want);
}

static void attend(window_rig *r, const window_layer *layer, const placed_step *step, const int32_t *texts) {
    device *d = r->d;
    const batch *b = step->b;
    const row_stretch *stretches = step->stretches;
    selection chosen = layer->pooled ? place_lists(r, b->n_rows) : (selection){0};
    write_text_rows(d, r->keys, r->reference.key_inputs, b, texts);
    write_text_rows(d, r->queries, r->reference.query_inputs, b, texts);
    poison_scratch(d);
    d->ops->window_attention(d, r->out, FEED_PLAIN | (runs_on_gpu(r) ? FEED_FP8_GROUP : FEED_FP8), r->queries,
                             &(column_run){r->keys, KEY_COLUMN, layer->width}, layer->pooled ? &chosen : NULL,
                             step->given_stretches, layer, &step->given);
    float *out = read_back(d, r->out, FEED_PLAIN, b->n_rows);
    if (runs_on_gpu(r))
        judge_groups(r, out, b->n_rows);
    else
        judge_feed(d, r->out, r->spare, b->n_rows);
    for (int32_t row = 0; row < b->n_rows; row++) {
        const float *got = out + row * r->out->width;
        int32_t s = b->row_seqs[row];
        for (int32_t i = 0; texts[row] == PADDING && i < r->out->width; i++)
            assert_true(got[i] == 0);
        if (texts[row] >= 0)
            judge_one_row(r, layer, &b->seqs[s], stretches && stretches[s].first > 0,
                          (window_view){.text = texts[row], .position = b->positions[row]}, got);
    }
    free(out);
}

static void note_zeros(window_rig *r, const step_seq *seq, bool is_cut, int32_t slot) {
    for (int32_t p = 0; p < TEXT_LENGTH; p++)
        r->is_zero[slot][p] = p < seq->position && (is_cut || r->is_zero[seq->slot][p]);
}

/* A later stretch would overwrite most of what an earlier one wrongly wrote, so here none ends its prefill.
 */
static void expect_rings_kept(window_rig *r, const cut_step *cut) {
    row_stretch unended[MAX_STRETCHES];
    for (int32_t s = 0; s < cut->b.n_seqs; s++) {
        unended[s] = cut->stretches[s];
        unended[s].ends_the_prefill = false;
    }
    batch b = cut->b;
    b.n_checkpoints = 0;
    size_t bytes = (size_t)(SCRIPT_SLOTS * b.page_bytes);
    char *before = memcpy(malloc(bytes), b.pool, bytes);
    placed_step step = place_step(r, &b, unended);
    write_window(r, &step);
    assert_int_equal(memcmp(before, b.pool, bytes), 0);
    free(before);
}

static void write_keys(window_rig *r, const placed_step *step) {
    const batch *b = step->b;
    const row_stretch *stretches = step->stretches;
    write_window(r, step);
    for (int32_t i = 0; stretches && i < b->n_checkpoints; i++) {
        const step_checkpoint *c = &b->host_checkpoints[i];
        note_zeros(r, &b->seqs[c->seq], stretches[c->seq].first > 0, c->slot);
    }
    for (int32_t s = 0; stretches && s < b->n_seqs; s++)
        if (stretches[s].ends_the_prefill)
            note_zeros(r, &b->seqs[s], stretches[s].first > 0, b->seqs[s].slot);
}

typedef struct {
    step_seq seqs[2 * SCRIPT_SLOTS];
    int32_t texts[2 * SCRIPT_SLOTS * BLOCK_ROWS];
    int32_t n_seqs;
} block_step;

static void add_block(block_step *blocks, int32_t slot, int32_t position, int32_t text) {
    if (position + BLOCK_ROWS > TEXT_LENGTH)
        return;
    for (int32_t i = 0; i < BLOCK_ROWS; i++)
        blocks->texts[blocks->n_seqs * BLOCK_ROWS + i] = text;
    blocks->seqs[blocks->n_seqs++] = (step_seq){.seat = text == PADDING ? -1 : slot,
                                                .slot = slot,
                                                .n_rows = BLOCK_ROWS,
                                                .position = position,
                                                .tokens_at = -1};
}

/* A block follows each sequence's last kept row, and each checkpoint. */
static void draft_blocks(window_rig *r, const batch *step, const int32_t *texts) {
    block_step blocks = {0};
    for (const step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++) {
        int32_t n_kept = 0, text = texts[seq->first_row];
        while (n_kept < seq->n_rows && texts[seq->first_row + n_kept] == text)
            n_kept++;
        add_block(&blocks, seq->slot, seq->position + n_kept, text);
    }
    for (int32_t i = 0; i < step->n_checkpoints; i++) {
        const step_checkpoint *c = &step->host_checkpoints[i];
        add_block(&blocks, c->slot, c->position, texts[step->seqs[c->seq].first_row]);
    }
    batch b = harness_batch(r->host, blocks.seqs, blocks.n_seqs, NULL, 0);
    b.pool = step->pool;
    b.page_bytes = step->page_bytes;
    b.n_pages = step->n_pages;
    window_layer layer = r->layer;
    layer.sees_block = true;
    layer.pooled = NULL;
    placed_step of_blocks = place_step(r, &b, NULL);
    attend(r, &layer, &of_blocks, blocks.texts);
}

static void run_step(void *context, const batch *b, const int32_t *texts) {
    window_rig *r = context;
    cut_step cut;
    fill_lists(r, b, texts);
    set_pooled_rows(r, b, true);
    if (r->way.tail) {
        int32_t cut_texts[SCRIPT_ROWS] = {0};
        cut_tails(&cut, r->d, b, r->way.tail);
        for (int32_t row = 0; row < cut.b.n_rows; row++)
            cut_texts[row] = texts[cut.source_rows[row]];
        r->chosen.source_rows = cut.source_rows;
        placed_step step = place_step(r, &cut.b, cut.stretches);
        attend(r, &r->layer, &step, cut_texts);
        r->chosen.source_rows = NULL;
        expect_rings_kept(r, &cut);
        write_keys(r, &step);
    } else {
        placed_step step = place_step(r, b, NULL);
        attend(r, &r->layer, &step, texts);
        /* A draft's keys are written without an attention before, so a GPU is made to forget that. */
        if (r->way.drafts)
            step = place_step(r, b, NULL);
        write_keys(r, &step);
    }
    set_pooled_rows(r, b, false);
    if (r->way.drafts)
        draft_blocks(r, b, texts);
}

static window_layer place_layer(const window_rig *r) {
    window_layer layer = r->reference.layer;
    int64_t word = sizeof(float);
    layer.key_norm.weight = placed(r, layer.key_norm.weight, layer.width * word);
    layer.rotation.inv_freq = placed(r, layer.rotation.inv_freq, layer.rotation.dim / 2 * word);
    layer.sinks = placed(r, layer.sinks, layer.n_heads * word);
    return layer;
}

void play_window(window_rig *r, uint64_t seed, way_to_run way) {
    const window_case *c = r->reference.c;
    device *d = r->d = harness_open_with((device_options){.threads = way.threads,
                                                          .max_rows = SCRIPT_ROWS,
                                                          .quantises_inputs = true,
                                                          .rounds_as_trained = c->rounds_as_trained});
    r->host = d->kind == DEVICE_CPU ? d : open_cpu((device_options){.threads = 1});
    r->gpu_pool = NULL;
    r->way = way;
    r->layer = place_layer(r);
    r->pooled =
        (pooled_layer){.ratio = 1, .width = c->width, .packing = c->pooled_packing, .page_offset = 32};
    r->layer.pooled = c->top_k ? &r->pooled : NULL;
    memset(r->is_zero, 0, sizeof r->is_zero);
    kaon_error err;
    assert_true(d->ops->prepare_window(d, &r->layer, &err));
    r->keys = new_rows(d, ROWS_SCORES, SCRIPT_ROWS, KEY_COLUMN + c->width, NULL);
    r->queries = new_rows(d, ROWS_PRODUCT, SCRIPT_ROWS, c->n_heads * c->width, NULL);
    r->out = new_rows(d, ROWS_INPUT, SCRIPT_ROWS, c->n_heads * c->width, NULL);
    r->spare = new_rows(d, ROWS_INPUT, SCRIPT_ROWS, c->n_heads * c->width, NULL);
    r->chosen = new_selection(r->host, SCRIPT_ROWS, c->top_k);
    byte_span ring = {r->layer.ring_offset, r->layer.n_ring_rows * packed_row_bytes(c->packing, c->width)};
    /* The ops write nothing of a page, but it must hold the pooled rows. */
    byte_span page_end = {r->pooled.page_offset + PAGE_TOKENS * packed_row_bytes(c->pooled_packing, c->width),
                          0};
    play_script(r->host, &(step_script){seed, way.longest_chunk, ring, {page_end, page_end}, run_step, r});
    if (runs_on_gpu(r))
        r->host->ops->close(r->host);
    d->ops->close(d);
}

void release_window(window_rig *r) {
    forget_results(&r->results);
    window_reference_free(&r->reference);
}
