/* The integer bookkeeping of a step, written once for every back end. A rule handles one sequence. Its work
 * is shared among `n_lanes` callers, and each phase ends for all of them before the next begins. */
#pragma once
#include "ops/ops.h"
#include "text/token_guide.h"

enum { RULE_PHASES = 2 };

#ifdef __CUDA_ARCH__
#define SEEN_ADD(entry) atomicAdd(entry, 1u)
#define SEEN_MARK(entry) atomicOr(entry, SEEN_IN_PROMPT)
#else
#define SEEN_ADD(entry) (*(entry) += 1u)
#define SEEN_MARK(entry) (*(entry) |= SEEN_IN_PROMPT)
#endif

PORTABLE bool has_penalties(const step_sampling *s) {
    return s->presence_penalty != 0 || s->frequency_penalty != 0 || s->repetition_penalty != 1;
}

PORTABLE bool is_decode(const step_seq *seq) {
    return seq->tokens_at < 0;
}

/* The token that a row scores, or NO_TOKEN if the row samples. */
PORTABLE int32_t known_next_token(const batch *b, const step_seq *seq, int row) {
    return is_decode(seq) ? NO_TOKEN : b->words[seq->tokens_at + row - seq->first_row + 1];
}

PORTABLE bool picks_token(const batch *b, const step_seq *seq) {
    return seq->seat >= 0 && seq->n_outputs > 0 &&
           known_next_token(b, seq, seq->first_row + seq->n_rows - 1) == NO_TOKEN;
}

/* The mask of a row that picks, or NULL. */
PORTABLE const uint32_t *token_mask(const step_tables *t, const step_seq *seq, int row) {
    int64_t index = is_decode(seq) ? row - seq->first_row : 0;
    if (index >= seq->sampling.n_masks)
        return NULL;
    return (const uint32_t *)t->step.words + seq->sampling.masks_at + index * mask_words(t->vocab_size);
}

PORTABLE bool mask_allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token % 32) & 1;
}

/* In (0, 1). Both back ends pick the token whose scaled logit plus -log(-log(this)) is largest. */
PORTABLE float sampling_noise(uint64_t seed, int32_t position, int32_t token) {
    return unit_float(mix64(mix64(mix64(seed) + (uint64_t)position) + (uint64_t)token));
}

PORTABLE uint32_t *seen_by(const step_tables *t, const step_seq *seq) {
    return t->seen + (int64_t)seq->seat * t->vocab_size;
}

PORTABLE void rule_begin_step(const step_tables *t, int index, int phase, int lane, int n_lanes) {
    const batch *b = &t->step;
    step_seq *seq = &b->seqs[index];
    const seat *from = seq->seat >= 0 && is_decode(seq) ? &t->seats[seq->seat] : NULL;
    if (phase == 0) {
        if (from && lane == 0) {
            seq->position = from->has_ended ? 0 : from->length;
            seq->n_records = from->has_ended ? 0 : from->n_records;
            seq->seat = from->has_ended ? -1 : seq->seat;
        }
        if (seq->n_history > 0)
            for (int token = lane; token < t->vocab_size; token += n_lanes)
                seen_by(t, seq)[token] = 0;
        return;
    }
    for (int i = lane; i < seq->n_rows; i += n_lanes) {
        int row = seq->first_row + i;
        b->tokens[row] = from ? from->tokens[i] : is_decode(seq) ? 0 : b->words[seq->tokens_at + i];
        b->positions[row] = seq->position + i;
        b->row_seqs[row] = index;
    }
    for (int i = lane; i < seq->n_outputs; i += n_lanes)
        b->output_rows[seq->first_output + i] = seq->first_row + seq->n_rows - seq->n_outputs + i;
    for (int i = lane; i < seq->n_history; i += n_lanes) {
        uint32_t *entry = seen_by(t, seq) + b->words[seq->history_at + i];
        if (i < seq->n_prompt)
            SEEN_MARK(entry);
        else
            SEEN_ADD(entry);
    }
}

/* Forced acceptance keeps floor(length) rows, and one more with the probability of its fraction. It never
 * overrules a mask. */
PORTABLE int count_accepted(const step_tables *t, const step_seq *seq) {
    kaon_token *outputs = t->outputs + seq->first_output;
    const int32_t *drafts = t->step.tokens + seq->first_row + 1;
    int accepted = 0;
    if (t->forced_length == 0 || seq->sampling.n_masks) {
        while (accepted < seq->n_rows - 1 && outputs[accepted].token == drafts[accepted])
            accepted++;
        return accepted;
    }
    float draw = sampling_noise(seq->sampling.seed, seq->position, NO_TOKEN);
    int forced = min_int((int)(t->forced_length - 1 + draw), seq->n_rows - 1);
    for (; accepted < forced && outputs[accepted].token != NO_TOKEN; accepted++)
        outputs[accepted].token = drafts[accepted];
    return accepted;
}

PORTABLE bool ends_sequence(const batch *b, const step_seq *seq, int32_t position, int32_t token) {
    for (int i = 0; position >= seq->sampling.banned_until && i < seq->n_stops; i++)
        if (b->words[seq->stops_at + i] == token)
            return true;
    return position + 1 == seq->max_length;
}

PORTABLE void commit_to_seat(const step_tables *t, const step_seq *seq, int n_standing) {
    seat *to = &t->seats[seq->seat];
    const kaon_token *outputs = t->outputs + seq->first_output;
    bool decode = is_decode(seq);
    int n_kept = decode ? 0 : n_standing - 1;
    do {
        n_kept++;
        to->length = seq->position + (decode ? n_kept : seq->n_rows);
        to->has_ended = ends_sequence(&t->step, seq, to->length, outputs[n_kept - 1].token);
    } while (n_kept < n_standing && !to->has_ended);
    to->n_records = decode ? delta_first_record(seq->n_records, seq->n_rows, t->max_records) + n_kept : 0;
    /* A failed row still needs a valid token: the next step is already queued. */
    to->tokens[0] = max_int(outputs[n_kept - 1].token, 0);
    if (has_penalties(&seq->sampling))
        for (int i = decode ? 0 : n_kept - 1; i < n_kept; i++)
            seen_by(t, seq)[max_int(outputs[i].token, 0)]++;
}

PORTABLE void rule_accept(const step_tables *t, int index, int phase, int lane, int n_lanes) {
    const step_seq *seq = &t->step.seqs[index];
    bool picks = picks_token(&t->step, seq);
    if (phase == 0 && lane == 0) {
        t->n_kept[index] = picks && is_decode(seq) ? 1 + count_accepted(t, seq) : seq->n_outputs;
        if (picks)
            commit_to_seat(t, seq, t->n_kept[index]);
    }
    if (phase == 0)
        return;
    for (int i = lane; i < seq->n_rows; i += n_lanes) {
        int32_t next = known_next_token(&t->step, seq, seq->first_row + i);
        if (next == NO_TOKEN && picks)
            next = t->outputs[seq->first_output + seq->n_outputs - seq->n_rows + i].token;
        t->next_tokens[seq->first_row + i] = max_int(next, 0);
    }
}

/* The draft batch starts at each sequence's last committed row. One that picked no token is padding there. */
PORTABLE void rule_begin_drafts(const step_tables *t, int index) {
    step_seq seq = t->step.seqs[index];
    int last = is_decode(&seq) ? t->n_kept[index] - 1 : seq.n_rows - 1;
    t->drafts.output_rows[index] = seq.first_row + last;
    t->drafts.row_seqs[index] = index;
    seq.seat = picks_token(&t->step, &seq) ? seq.seat : -1;
    seq.position += last;
    seq.first_row = index;
    seq.n_rows = 1;
    seq.tokens_at = -1;
    t->drafts.seqs[index] = seq;
}

/* The draft in drafts.tokens goes to the seat, and becomes the row at the next position. */
PORTABLE void rule_take_draft(const step_tables *t, int index) {
    step_seq *seq = &t->drafts.seqs[index];
    if (seq->seat >= 0)
        t->seats[seq->seat].tokens[1 + t->draft_index] = t->drafts.tokens[index];
    t->next_drafts[index * (t->step.decode_rows - 1) + t->draft_index] = t->drafts.tokens[index];
    t->drafts.positions[index] = ++seq->position;
}

/* A block starts with the newest token, which the target has yet to run. The draft batch then walks along it:
 * its token is the one before the next draft, and its output row is that draft's row. */
PORTABLE void rule_begin_block(const step_tables *t, int index) {
    rule_begin_drafts(t, index);
    step_seq seq = t->drafts.seqs[index];
    t->drafts.tokens[index] = t->next_tokens[t->drafts.output_rows[index]];
    seq.position++;
    seq.n_rows = t->block.decode_rows;
    t->drafts.output_rows[index] = seq.first_row = index * seq.n_rows;
    t->block.seqs[index] = seq;
    for (int i = 0; i < seq.n_rows; i++) {
        t->block.tokens[seq.first_row + i] = i ? t->mask_token : t->drafts.tokens[index];
        t->block.positions[seq.first_row + i] = seq.position + i;
        t->block.row_seqs[seq.first_row + i] = index;
    }
}

PORTABLE void rule_take_block_draft(const step_tables *t, int index) {
    rule_take_draft(t, index);
    t->drafts.output_rows[index]++;
}

PORTABLE void rule_apply(step_rule rule, const step_tables *t, int index, int phase, int lane, int n_lanes) {
    if (rule == RULE_BEGIN_STEP)
        rule_begin_step(t, index, phase, lane, n_lanes);
    else if (rule == RULE_ACCEPT)
        rule_accept(t, index, phase, lane, n_lanes);
    else if (rule == RULE_BEGIN_DRAFTS && phase == 0 && lane == 0)
        rule_begin_drafts(t, index);
    else if (rule == RULE_TAKE_DRAFT && phase == 0 && lane == 0)
        rule_take_draft(t, index);
}

/* Apart from the others, so that a back end without a drafter of blocks carries no code for them. */
PORTABLE void rule_apply_to_block(step_rule rule, const step_tables *t, int index) {
    if (rule == RULE_BEGIN_BLOCK)
        rule_begin_block(t, index);
    else if (rule == RULE_TAKE_BLOCK_DRAFT)
        rule_take_block_draft(t, index);
}
